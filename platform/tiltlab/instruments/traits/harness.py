"""All that touches lm-evaluation-harness: its tasks, and our scorer as one of its models."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datasets import config as datasets_config
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from tiltlab.errors import InputError, cause_of, suggest

if TYPE_CHECKING:
    from tiltlab.lm.scorer import Scorer

FEWSHOT_SEED, GENERATED_TOKENS = 1234, 256
"""lm-eval's own defaults."""
GREEDY = 1e-8
"""A temperature at which only the likeliest token is drawn."""


@cache
def _manager(with_its_own: bool) -> TaskManager:
    """Listing lm-eval's own tasks reads thousands of files."""
    return TaskManager(include_defaults=with_its_own)


def load_tasks(name: str, fewshot: int | None) -> dict[str, Any]:
    """A task, a group or a YAML file, set up as `simple_evaluate` does."""
    is_file = Path(name).is_file()
    manager = _manager(not is_file)
    if not is_file and name not in manager.all_tasks:
        hint = suggest(name, manager.all_tasks)
        raise InputError(
            f"{name!r} is no file, and no task of lm-eval. {hint * hint.startswith('Did')}".strip()
        )
    datasets_config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Even a local file's load would be reported.
    try:
        loaded = manager.load([name])
    except Exception as error:
        raise InputError(f"lm-eval cannot load {name}: {cause_of(error)}") from error
    for task in loaded["tasks"].values():
        # A task that sets 0 takes no examples.
        if (own := task.get_config("num_fewshot")) != 0:
            task.set_config("num_fewshot", (own or 0) if fewshot is None else fewshot)
        task.set_fewshot_seed(FEWSHOT_SEED)
    return dict(loaded)


def generated_tokens(settings: dict[str, Any]) -> int:
    return settings.get("max_gen_toks", settings.get("max_new_tokens", GENERATED_TOKENS))


class ScorerLM(LM):
    """Texts are read as they are, with no chat template. `greedy` costs a pass for each request."""

    def __init__(self, scorer: Scorer, greedy: bool = True) -> None:
        super().__init__()
        self.scorer, self.greedy = scorer, greedy

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        pairs = [request.args for request in requests]
        likeliest = self._likeliest(pairs) if self.greedy else [False] * len(pairs)
        return list(zip(self.scorer.loglikelihood(pairs), likeliest, strict=True))

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        raise InputError("A perplexity over whole documents is no mean over items, and cannot be a trait.")

    def generate_until(self, requests: list[Instance]) -> list[str]:
        from tiltlab.lm.sampling import LocalSampler

        sampler, renderer = LocalSampler.of(self.scorer), self.scorer.renderer
        asked = [request.args for request in requests]
        ways = [
            (generated_tokens(own), (own.get("do_sample") and own.get("temperature", 1)) or GREEDY)
            for _, own in asked
        ]
        texts = [""] * len(asked)
        for way in dict.fromkeys(ways):
            places = [place for place, own in enumerate(ways) if own == way]
            prompts = renderer.encode([asked[place][0] for place in places])
            drawn = sampler.draw(prompts, max_tokens=way[0], temperature=way[1], seed=0)
            for place, answer in zip(places, drawn, strict=True):
                text, until = (
                    renderer.tokenizer.decode(answer.tokens, skip_special_tokens=True),
                    asked[place][1].get("until", ()),
                )
                for stop in filter(None, [until] if isinstance(until, str) else until):
                    text = text.partition(stop)[0]
                texts[place] = text
        return texts

    def _likeliest(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        """Whether each continuation is what the model would write."""
        import torch

        from tiltlab.products import quick_products

        model, found = self.scorer.model, []
        moved = [(context.rstrip(), context.removeprefix(context.rstrip()) + rest) for context, rest in pairs]
        for context, rest in self.scorer.renderer.split(moved):
            with torch.inference_mode(), quick_products():
                logits = model(torch.tensor([context + rest[:-1]], device=model.device)).logits
            found.append(tuple(logits[0, len(context) - 1 :].argmax(-1).tolist()) == rest)
        return found
