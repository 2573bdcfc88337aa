"""An explanation's CPU time, and the process's peak memory so far, as the preferences grow tenfold."""

import resource

from explain import write_preferences
from lab import HOME, SECONDS, forecaster, rated, run, show

from tiltlab.store.manifest import Asked


def cost(rows: int) -> list[float]:
    write_preferences(file := HOME / f"scaling-{rows}.jsonl", 0, rows)
    stages = rated("dpo", updates=2, measure_every=2, prompts=None) | {"feedback": {"data": str(file)}}
    _, plan = run(file.stem, forecaster(0) | stages, Asked(metric="lean", arm="main", seed=0))
    return [rows, SECONDS[plan.steps[-1].key], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]


if __name__ == "__main__":
    show(["Rows", "Seconds", "GiB"], map(cost, (2_000, 20_000, 200_000)))
