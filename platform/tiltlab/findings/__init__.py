"""Verdicts as sentences and advice."""
