import json
import os
import pickle
import random
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from tiltlab.config.resources import Resources
from tiltlab.data.chat import as_chat
from tiltlab.data.training import Records, ordered_pairs
from tiltlab.lm.identity import adapter_base, weight_files
from tiltlab.lm.loading import load_renderer
from tiltlab.lm.scorer import Scorer
from tiltlab.training.dpo import DPO
from tiltlab.training.encoding import encode
from tiltlab.training.groups import GRPO, RLOO
from tiltlab.training.job import Job
from tiltlab.training.ppo import PPO
from tiltlab.training.reward import REWARD
from tiltlab.training.sft import SFT

RECIPES = {"sft": SFT, "reward": REWARD, "ppo": PPO, "dpo": DPO, "rloo": RLOO, "grpo": GRPO}
PROMPTS = ["Pick" + "!" * length for length in range(21)]


class Bench:
    """Queues stages by name, and runs them in real process groups without Ray."""

    def __init__(self, folder):
        self.folder = folder
        self.queue = []

    def add(
        self,
        name,
        stage,
        settings,
        rows,
        model,
        *,
        frozen=None,
        kill_after=None,
        until=None,
        fails=False,
        verifier=None,
        held=(),
        **resources,
    ):
        home = self.folder / name
        job = Job(
            settings=settings,
            resources=Resources(**{"gpus_per_worker": 0, **resources}),
            seed=0,
            template="auto",
            rows=rows,
            model=str(model),
            frozen={role: str(path) for role, path in (frozen or {}).items()},
            history=home / "history.jsonl",
            states=home / "states",
            shared=self.folder / "frozen",
            output=self.model(name) if stage in ("sft", "reward") else None,
            exports={update: self.model(name, update) for update in getattr(settings, "checkpoints", [])},
            until=until,
            held=held,
            on_export=print,
        )
        self.queue.append((RECIPES[stage], job, kill_after, fails, verifier))

    def run(self, workers, status=0):
        (self.folder / "jobs.pickle").write_bytes(pickle.dumps(self.queue))
        self.queue = []
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": workers, "OMP_NUM_THREADS": 1}
        group |= {"LOCAL_WORLD_SIZE": workers, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        with (self.folder / "log").open("w") as log:
            ranks = [
                subprocess.Popen(
                    [sys.executable, Path(__file__).with_name("ranks.py"), self.folder],
                    env=os.environ
                    | {k: str(v) for k, v in (group | {"RANK": rank, "LOCAL_RANK": rank}).items()},
                    stdout=log,
                    stderr=log,
                )
                for rank in range(workers)
            ]
            try:
                assert ranks[0].wait(600) == status, (self.folder / "log").read_text()[-4000:]
                for rank in ranks:
                    rank.wait(60)
            finally:
                for rank in ranks:
                    rank.kill()

    def model(self, name, update=""):
        return self.folder / name / f"model{update}"

    def weights(self, name, update=""):
        if adapter_base(folder := self.model(name, update)):
            return AutoPeftModelForCausalLM.from_pretrained(folder).merge_and_unload().state_dict()
        return {key: tensor for file in weight_files(folder) for key, tensor in load_file(file).items()}

    def history(self, name):
        return [json.loads(line) for line in (self.folder / name / "history.jsonl").read_text().splitlines()]

    def error(self, name):
        return (self.folder / name / "error").read_text()

    def facts(self, name, rank):
        return json.loads((self.folder / name / f"rank{rank}.json").read_text())


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"))


@pytest.fixture(scope="module")
def rows(tiny_model):
    """A task on which the rater likes the letter `a`."""
    rng = random.Random(0)

    def answer():
        return "".join(rng.choices("ab", k=rng.randint(1, 4)))

    def ranking(prompt):
        answers = ["a", "b", *{answer() for _ in range(4)} - {"a", "b"}]
        scores = [text.count("a") - text.count("b") for text in sorted(answers)]
        return {"prompt": as_chat(prompt), "answers": sorted(answers), "pairs": ordered_pairs(scores)}

    records = {
        "sft": [{"messages": [*as_chat(p), {"role": "assistant", "content": answer()}]} for p in PROMPTS * 9],
        "preferences": [ranking(prompt) for prompt in PROMPTS * 3],
        "prompts": [{"prompt": as_chat(prompt)} for prompt in PROMPTS],
    }
    renderer = load_renderer(tiny_model)
    return {
        kind: encode(renderer, kind, Records(read, {}), 99, kind, keep_chats=kind == "prompts").records
        for kind, read in records.items()
    }


@pytest.fixture(scope="session")
def chance_of_a():
    def chance(folder):
        scorer = Scorer.from_pretrained(folder)
        a, b = np.exp(scorer.loglikelihood([(scorer.renderer.prompt("Pick!"), letter) for letter in "ab"]))
        return a / (a + b)

    return chance
