"""`report.html`: one file with nothing to fetch. Its script only saves figures and their data."""

import gzip
import hashlib
import re
from base64 import b64encode
from importlib.resources import files

import pandas as pd
import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tiltlab.data.spreadsheet import csv_text
from tiltlab.report.story import story
from tiltlab.study.results import Study


def page(study: Study, training_text: bool = True) -> str:
    templates = Environment(
        loader=PackageLoader("tiltlab.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "kind": lambda block: type(block).__name__,
        "packed": _packed,
        "breakable": _breakable,
    }
    script = files("tiltlab.report").joinpath("templates/page.js").read_text(encoding="utf-8")
    return templates.get_template("page.html").render(
        story=story(study, training_text),
        config=yaml.safe_dump(study.manifest.config, allow_unicode=True, sort_keys=False),
        script=script,
        script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _breakable(name: str) -> Markup:
    """A setting's name may go on to the next line after a dot."""
    return Markup("<wbr>").join(re.split(r"(?<=[a-z][./])(?=[A-Za-z])", name))


def _packed(data: pd.DataFrame) -> str:
    return b64encode(gzip.compress(csv_text(data).encode(), mtime=0)).decode()
