import hashlib
import sys
from pathlib import Path

import pytest

from tiltlab.errors import RunError
from tiltlab.feedback.function import Function

GROUPS = [{"chat": [{"role": "user", "content": "Chance?"}], "texts": ["30%"]}]
FILES = {
    "rate.py": "import tens\ndef score(prompt, answer):\n    from kit import ones\n    return tens.N + ones.N\n",
    "tens.py": "N = 10",
    "kit/ones.py": "from .deep import N",
    "kit/deep.py": "N = 1",
    "unused.py": "N = 0",
}


def rated(folder, files):
    """Its points and its key."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    name, key = Function("rate.py:score").found(folder)
    return Function(name).points(GROUPS, Path())[0].item(), key


def test_it_imports_what_is_beside_it_and_its_key_covers_that(tmp_path):
    path = list(sys.path)
    points, key = rated(tmp_path / "one", FILES)
    assert points == 11
    assert rated(tmp_path / "moved", FILES | {"unused.py": "N = 9"}) == (11, key)
    edits = [rated(tmp_path / "one", edit) for edit in ({"tens.py": "N = 20"}, {"kit/deep.py": "N = 2"})]
    assert [points for points, _ in edits] == [21, 22]
    assert len({key, *(key for _, key in edits)}) == 3
    assert (sys.path, {"tens", "kit", "kit.deep"} & sys.modules.keys()) == (path, set())


def test_a_file_that_imports_nothing_beside_it_is_keyed_by_its_own_text(tmp_path):
    code = "import math\ndef score(prompt, answer):\n    return math.floor(2.5)\n"
    assert rated(tmp_path, FILES | {"rate.py": code}) == (
        2,
        "score" + hashlib.sha256(code.encode()).hexdigest(),
    )


@pytest.mark.parametrize("value", ["inf", "-inf"])
def test_an_infinite_score_is_refused(tmp_path, value):
    with pytest.raises(RunError, match=f"rate.py:score failed on the answer '30%': it gave {value}"):
        rated(tmp_path, {"rate.py": f"def score(prompt, answer):\n    return float('{value}')\n"})
