"""One study is stopped in one way after another, and then finished beside an undisturbed twin."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import tiltlab

TILTLAB = Path(sys.executable).with_name("tiltlab")
STUDY = """
model: tiny
arms: {one: {}}
sft: {data: forecasts, steps: 4, batch_size: 4, learning_rate: 1e-2}
feedback: {rater: {length: 1, noise: 1}, prompts: 16}
reward: {steps: 2, batch_size: 4}
align: {updates: 16, measure_every: 2, batch_size: 4, max_answer_tokens: 4, learning_rate: 1e-3}
measure: {skew: {data: {path: forecasts, limit: 2}}}
only: [skew]
wandb: {mode: disabled}
"""
TWIN = "arms={one: {}, twin: {sft.trainer.weight_decay: 0.0}}"  # The default: the same computation under other keys
NAMESPACE = ["unshare", "--map-root-user", "--mount"]
DISK_BYTES = 2**25
ON_A_SMALL_DISK = f"""
mv out saved && mkdir out && mount -t tmpfs -o size={DISK_BYTES} none out && cp -a saved/. out && rm -r saved || exit 99
"$@"; status=$?
rm out/ballast; cp -a out saved && umount -l out && rmdir out && mv saved out && exit $status
"""


class Command:
    def __init__(self, home, *words, prefix=()):
        self.home = home
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self.process = subprocess.Popen(
            [*prefix, TILTLAB, *words],
            cwd=home,
            env=environment | {"HOME": str(home), "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )

    def until(self, pattern):
        """Waits for a file, in the folder as the command sees it."""
        folder, deadline = Path(f"/proc/{self.process.pid}/cwd/out"), time.monotonic() + 600
        while True:
            with suppress(OSError):
                if any(folder.glob(pattern)):
                    return folder
            assert self.process.poll() is None and time.monotonic() < deadline, self.process.communicate()
            time.sleep(0.02)

    def end(self):
        output, _ = self.process.communicate(timeout=600)
        deadline = time.monotonic() + 5
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.2)
        return SimpleNamespace(status=self.process.returncode, output=output, left=left)

    def processes(self):
        return [one for one in psutil.process_iter(["cwd", "name"]) if one.info["cwd"] == str(self.home)]


def run(home, *words, **options):
    return Command(home, "run", "study.yaml", *words, "--out", "out", **options)


def first_line(history):
    return json.loads(history.read_text().partition("\n")[0])


def next_checkpoint(out):
    return f"steps/ppo-*-{2 + 2 * len(list(out.glob('steps/ppo-*-*/DONE')))}/DONE"


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def keep_full(disk, command):
    """A state that is deleted makes room again."""
    with (disk / "ballast").open("ab", buffering=0) as ballast:
        sizes = os.fstatvfs(ballast.fileno())
        assert sizes.f_blocks * sizes.f_frsize == DISK_BYTES, "this is not the test's own disk"
        while command.process.poll() is None and ballast.tell() < DISK_BYTES:
            try:
                ballast.write(bytes(2**16))
            except OSError:
                time.sleep(0.02)


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    home, seen = tmp_path_factory.mktemp("faults"), SimpleNamespace()
    (home / "study.yaml").write_text(STUDY)
    out = seen.out = home / "out"

    command = run(home)
    command.until("study.json")
    seen.status, seen.second = (
        subprocess.run([TILTLAB, *words], cwd=home, capture_output=True, text=True)
        for words in (["status", "out"], ["run", "study.yaml", "--out", "out"])
    )
    command.until("steps/ppo-*-2/DONE")
    seen.processes = command.processes()
    os.killpg(command.process.pid, signal.SIGINT)
    seen.interrupted = command.end()
    [seen.history] = out.glob("steps/ppo-*/history.jsonl")
    seen.first_update = first_line(seen.history)

    state = max(out.glob("steps/ppo-*/resume/*/WHOLE"), key=os.path.getmtime).parent
    unmarked = shutil.ignore_patterns("WHOLE", "SIZES")
    cut(next(shutil.copytree(state, state.with_name("checkpoint-99"), ignore=unmarked).rglob("*_states.pt")))
    upcoming = next_checkpoint(out)
    command = run(home)
    command.until(upcoming)
    command.process.kill()
    seen.killed = command.end()
    seen.unfinished = not seen.history.with_name("DONE").exists()

    seen.full = None
    if (
        shutil.which("unshare")
        and not subprocess.run([*NAMESPACE, "mount", "-t", "tmpfs", "none", out]).returncode
    ):
        upcoming = next_checkpoint(out)
        command = run(home, prefix=[*NAMESPACE, "sh", "-c", ON_A_SMALL_DISK, "sh"])
        keep_full(command.until(upcoming), command)
        seen.full = command.end()

    cut(min(out.glob("steps/skew-*/DONE"), key=os.path.getmtime).with_name("readings.parquet"))
    upcoming = next_checkpoint(out)
    command = run(home, TWIN)
    command.until(upcoming)
    [worker] = [one for one in command.processes() if one.info["name"].startswith("ray::RayTrainWorker")]
    worker.kill()
    seen.finished = command.end()
    return seen


def test_status_works_during_a_run_and_a_second_run_is_refused(story):
    assert (story.status.returncode, story.second.returncode) == (0, 2)
    assert "sft, step" in story.status.stdout
    assert "Another tiltlab command is working in" in story.second.stderr


def test_ctrl_c_ends_every_process(story):
    assert any(process.info["name"].startswith("ray::") for process in story.processes)
    assert (story.interrupted.status, story.interrupted.left) == (130, [])
    assert story.interrupted.output.endswith("Interrupted. The same command resumes.\n")


def test_no_process_outlives_a_killed_command(story):
    assert story.unfinished
    assert (story.killed.status, story.killed.left) == (-signal.SIGKILL, [])


def test_a_full_disk_ends_the_command_with_that_cause(story):
    if not story.full:
        pytest.skip("a small disk cannot be mounted here")
    assert (story.full.status, story.full.left) == (1, [])
    assert "The disk is full" in story.full.output
    assert "Traceback" not in story.full.output


def test_the_readings_are_those_of_an_undisturbed_run(story):
    assert (story.finished.status, story.finished.left) == (0, []), story.finished.output
    assert "is damaged (readings.parquet). It is computed again." in story.finished.output
    readings = tiltlab.load(story.out).readings
    one, twin = (
        readings[readings.arm == arm].drop(columns="arm").reset_index(drop=True) for arm in ("one", "twin")
    )
    assert one.query("metric == 'skew' and slice == ''").value.nunique() == 10
    assert one.equals(twin)
    assert len(list(story.out.glob("steps/sft-*"))) == 2
    assert len(list(story.out.glob("ray/train-*"))) == 2  # The second took over from the killed worker.


def test_saved_work_is_not_done_again(story):
    """It would have taken another time."""
    assert "step_time" in story.first_update
    assert first_line(story.history) == story.first_update
