"""How long the commands that do no work keep a user waiting: the median CPU time of seven runs."""

import os
import subprocess
from statistics import median
from tempfile import TemporaryDirectory

from processes import TILTLAB
from timing import row

from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.plan.prepare import prepare


def seconds_of(words: list[str], status: int) -> float:
    before = sum(os.times()[2:4])
    done = subprocess.run([TILTLAB, *words], capture_output=True, text=True)
    if done.returncode != status:
        raise SystemExit(done.stderr)
    return sum(os.times()[2:4]) - before


def main() -> None:
    with TemporaryDirectory() as folder:
        design = load_design("smoke", [])
        prepare(design, *lay_out(design, folder))
        commands = {
            "`tiltlab --help`": (["--help"], 0),
            "`tiltlab status`": (["status", folder], 0),
            "A config error": (["run", "align.kl_coeff=0.1"], 2),
        }
        for work, command in commands.items():
            seconds = median(seconds_of(*command) for _ in range(7))
            row(work, f"{seconds:.2f} s", "", "", "1 s", seconds <= 1)


if __name__ == "__main__":
    main()
