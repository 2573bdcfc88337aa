"""The kinds of step. Each knows its settings, its key, its resources and how it runs."""
