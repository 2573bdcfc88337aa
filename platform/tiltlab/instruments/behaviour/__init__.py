"""What a policy writes, and what its reward model and a gold rater make of it."""

from tiltlab.instruments.behaviour.instrument import Behaviour

__all__ = ["Behaviour"]
