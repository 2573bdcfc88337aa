"""A config as keyed steps, and what they cost."""
