"""Behaviours that a user defines with a file. Each kind is an instrument, which runs under the trait's name."""
