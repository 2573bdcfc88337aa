"""The records of a `datasets` table, from the Hub, a folder or a Parquet file that the library wrote."""

from typing import Any

from tiltlab.config.base import HUB_NAME, Source
from tiltlab.data.files.cells import NO_CLASS, Numbered, numbered
from tiltlab.errors import InputError

SIGN_IN = "sign in with `hf auth login` or set HF_TOKEN."


def hub_records(name: str, source: Source) -> Numbered:
    import datasets
    from huggingface_hub import HfApi

    named = HUB_NAME.fullmatch(name)
    repository, revision = named.groups() if named else (name, None)
    try:
        if revision:
            # Left to itself, `datasets` takes whichever revision it cached last when the Hub does not answer.
            hub = HfApi(datasets.config.HF_ENDPOINT)
            revision = hub.dataset_info(repository, revision=revision).sha
        table = datasets.load_dataset(repository, source.subset, split=source.split, revision=revision)
    except Exception as error:
        raise InputError(f"{name} {_cure(error, repository)}") from None
    return with_class_names(table)


def with_class_names(table: Any) -> Numbered:
    from datasets import ClassLabel

    records = list(table)
    for column, kind in table.features.items():
        for record in records if isinstance(kind, ClassLabel) else ():
            number = record[column]
            record[column] = NO_CLASS if number is None or number < 0 else kind.int2str(number)
    return numbered(records)


def _cure(error: Exception, repository: str) -> str:
    from datasets.exceptions import DatasetNotFoundError
    from huggingface_hub import errors

    # `datasets` has one error for a gated set and a missing one, and cuts it off from its cause.
    missing = isinstance(error, DatasetNotFoundError | errors.RepositoryNotFoundError)
    if isinstance(error, errors.GatedRepoError) or (missing and "is a gated dataset" in str(error)):
        return f"is gated. Ask for access at https://huggingface.co/datasets/{repository}, then {SIGN_IN}"
    if missing:
        return f"is neither a file nor a Hub data set. Check its spelling, and if it is private, {SIGN_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "names a revision that the data set does not have. Give a branch, a tag or a commit after `@`."
    said = " ".join(str(error).partition("Example of usage")[0].split())[:300].rstrip(".")
    if isinstance(error, ValueError):
        return f"did not load: {said}. `subset` chooses the config, and `split` the split."
    return f"is not a file, and did not load as a Hub data set: {said}."
