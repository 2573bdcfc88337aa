"""The files that define a trait, and three small model-written ones."""
