"""Metrics as smooth functions of a model's log-probabilities."""
