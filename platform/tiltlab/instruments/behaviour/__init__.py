"""What a policy writes, and what its reward model and a gold rater make of it."""

from tiltlab.instruments.behaviour.instrument import Behaviour, Beside

__all__ = ["Behaviour", "Beside"]
