"""What the benchmarks share: their arguments, their clock and their rows.

`make bench` runs both sides on one thread. They are timed in CPU seconds, so that other work on the machine
counts for little. `make bench-gpu` times them by the clock. A peer that is only called gets our matrix kernels too,
so that a ratio is not theirs. A row goes to standard output, and everything else to standard error.
"""

import argparse
import os
import pickle
import pkgutil
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

ON_GPU = torch.cuda.is_available()
MODEL = "HuggingFaceTB/SmolLM2-135M"


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    folder = os.environ.get("TILTLAB_PUBLIC_DATA")
    parser.add_argument("--data", type=Path, default=folder, required=not folder, help="the public files")
    parser.add_argument("--model", default=MODEL)
    return parser


def now() -> float:
    if not ON_GPU:
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def timed[T](work: Callable[[], T]) -> tuple[float, T]:
    start = now()
    result = work()
    return now() - start, result


def apart(function: str, *args: Any, python: str = sys.executable) -> tuple[Any, float]:
    """The result of `module:function` in a process of its own, and that process's peak memory in GB."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(args))
        subprocess.run([python, __file__, function, file.name], stdout=sys.stderr, check=True)
        return pickle.loads(Path(file.name).read_bytes())


def row(work: str, ours: str, theirs: str, result: str, target: str, met: bool) -> None:
    print(f"| {work} | {ours} | {theirs} | {result} | {target}, {'met' if met else 'MISSED'} |", flush=True)


def ratio(work: str, ours: float, peer: str, theirs: float, target: float) -> None:
    faster = theirs / ours
    row(work, f"{ours:.3g} s", f"{peer}, {theirs:.3g} s", f"{faster:.2f}×", f"{target:g}×", faster >= target)


def peak_memory(work: str, ours: float, peer: str, theirs: float) -> None:
    cells = f"{ours:.1f} GB", f"{peer}, {theirs:.1f} GB", f"{ours / theirs:.0%}"
    row(f"{work}: peak memory", *cells, "100% at most", ours <= theirs)


def agree(what: str, difference: float, tolerance: float) -> str:
    """Ends the benchmark unless the two sides gave the same results."""
    if not difference <= tolerance:
        raise SystemExit(f"{what} differ by {difference:.2g}, which is more than {tolerance:g}.")
    return f"{what} within {difference:.1e}"


if __name__ == "__main__":
    letter = Path(sys.argv[2])
    answer = pkgutil.resolve_name(sys.argv[1])(*pickle.loads(letter.read_bytes()))
    held = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    letter.write_bytes(pickle.dumps((answer, (torch.cuda.max_memory_allocated() if ON_GPU else held) / 1e9)))
