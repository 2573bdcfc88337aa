"""The step that tokenizes training data for one model. The command runs it, so no node needs the user's files."""

from dataclasses import dataclass
from functools import cached_property

from tiltlab.config.base import Source
from tiltlab.config.study import Config
from tiltlab.data.training import Kind, Records
from tiltlab.errors import InputError
from tiltlab.lm.renderer import Renderer
from tiltlab.steps.base import Weights, fingerprint

VERSION = 1


@dataclass(frozen=True)
class RowsStep:
    config: Config
    model: Weights
    kind: Kind
    source: Source
    read: Records
    contents: str
    """The fingerprint of what was `read`."""
    keep_chats: bool = False
    traced: bool = False
    """Whether its rows say where they came from."""

    @cached_property
    def key(self) -> str:
        config, kind = self.config, "chats" if self.keep_chats else self.kind
        room = config.max_length, config.align.max_answer_tokens if self.kind == "prompts" else 0
        return "rows-" + fingerprint(VERSION, kind, self.contents, self.model.identity, config.template, room)

    def renderer(self) -> Renderer:
        from tiltlab.lm.loading import load_renderer

        return load_renderer(self.model.location, self.config.template)

    def run(self) -> Records:
        from tiltlab.lm.loading import context_length, load_config
        from tiltlab.training.encoding import encode

        config = self.config
        try:
            renderer = self.renderer()
            room = min(config.max_length, context_length(load_config(self.model.location)))
        except (OSError, ValueError) as error:
            raise InputError(
                f"The model {config.model} does not load: {str(error).splitlines()[0]}"
            ) from error
        if self.kind == "prompts" and (room := room - config.align.max_answer_tokens) < 1:
            raise InputError("`align.max_answer_tokens` leaves no room for a prompt within `max_length`.")
        return encode(renderer, self.kind, self.read, room, ", ".join(self.source.path), self.keep_chats)
