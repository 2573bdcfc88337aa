"""Refuses, before any work, a study that could only fail or wait for ever."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import hf_hub_download
from rich.filesize import decimal

from tiltlab.config.resources import Resources
from tiltlab.config.study import Config
from tiltlab.errors import InputError, cause_of
from tiltlab.lm.identity import is_endpoint
from tiltlab.plan.estimates import estimate
from tiltlab.plan.retention import check_weights_remain
from tiltlab.plan.trials import Plan
from tiltlab.runtime.cluster import fit_to, node_resources, on_every_node
from tiltlab.store.folder import Store

PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Fit:
    nodes: list[dict[str, float]]
    resources: Resources
    """With its blanks filled in."""
    at_once: int


def check_storage(plan: Plan, config: Config, store: Store) -> None:
    check_weights_remain(plan, store)
    if config.wandb.weights and (store.remote or config.resources.keep == "none"):
        raise InputError(
            "`wandb.weights` needs the weights in a folder: not in S3, nor with `resources.keep=none`."
        )
    if store.remote:
        return
    if (needed := estimate(plan, config, store).weights) > store.free_bytes or store.full:
        raise InputError(
            f"{store} has {decimal(store.free_bytes)} free, and the weights still to be saved take "
            f"{decimal(int(needed))}. Free some space, measure less often, or set `resources.keep`."
        )


def check_cluster(plan: Plan, wanted: Resources, store: Store) -> Fit:
    """Needs Ray to be connected."""
    nodes = node_resources()
    fit = Fit(nodes, *fit_to(nodes, wanted))
    if len(nodes) == 1:
        return fit
    with store.nonce() as nonce:
        answers = on_every_node(
            node_problems, store, nonce, version("tiltlab"), _sources(plan, store), seconds=PATIENCE_SECONDS
        )
    if problems := [
        f"The node at {address} {problem}"
        for address, found in answers
        for problem in (found if isinstance(found, list) else [f"cannot run tiltlab: {cause_of(found)}"])
    ]:
        raise InputError("\n".join(dict.fromkeys(problems)))
    return fit


def node_problems(store: Store, nonce: str, ours: str, sources: list[str]) -> list[str]:
    problems = [storage_problem(store, nonce), *map(_source_problem, sources)]
    if (theirs := version("tiltlab")) != ours:
        problems.append(f"has tiltlab {theirs}, and this command is {ours}.")
    return list(filter(None, problems))


def storage_problem(store: Store, nonce: str | None = None) -> str | None:
    """`nonce` is one that another node wrote."""
    try:
        if nonce and store.read(nonce) != nonce:
            return f"does not see {store}. Put --out on shared storage, or in S3."
        with store.nonce():
            return None
    except OSError as error:
        return f"cannot write to {store}: {cause_of(error)}"


def _sources(plan: Plan, store: Store) -> list[str]:
    """The models and code from outside the study that its workers will load."""
    found = filter(None, plan.still_needed(store.local))
    return sorted(name for name in found if not (is_endpoint(name) or Path(name).is_relative_to(store.root)))


def _source_problem(source: str) -> str | None:
    if Path(source).is_absolute():
        return None if Path(source).exists() else f"does not see {source}."
    repository, _, revision = source.partition("@")
    try:
        hf_hub_download(repository, "config.json", revision=revision)
    except Exception as error:
        return f"cannot get {source} from the Hub: {cause_of(error)}"
    return None
