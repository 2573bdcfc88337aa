"""What the page and each instrument's section are drawn with."""
