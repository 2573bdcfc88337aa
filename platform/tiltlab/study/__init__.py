"""A study folder as users open it, and its gate."""
