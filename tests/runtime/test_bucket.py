"""Studies in S3, against a real server. A store that has been pickled is a worker's, with its own cache."""

import pickle
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from botocore.exceptions import EndpointConnectionError

import tiltlab
from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.errors import InputError, RunError
from tiltlab.links import link
from tiltlab.plan.prepare import prepare
from tiltlab.runtime import upkeep
from tiltlab.seals import files_in
from tiltlab.store import lease
from tiltlab.store.bucket import Bucket, BucketError
from tiltlab.store.bucket_store import BucketStore
from tiltlab.store.folder import OWNED

ROWS = [{"input_ids": [1, 2, 3]}]


@pytest.fixture
def node(s3, monkeypatch, tmp_path):
    def on(name):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        return pickle.loads(pickle.dumps(BucketStore.at(s3, "command")))

    return on


@pytest.fixture
def quick_lease(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 2)


def save_weights(store, key, content):
    with store.writing(key):
        store.weights(key).mkdir()
        (store.weights(key) / "model.safetensors").write_bytes(content)


def test_what_one_node_commits_another_reads(node):
    one, other = node("one"), node("other")
    content = bytes(range(256)) * 40_000  # enough to be sent in parts
    assert not other.done("sft-1")
    save_weights(one, "sft-1", content)
    one.save_rows("rows-1", ROWS, {})
    one.fail("ppo-1", "Trübsal")
    fetched = Path(other.fetch(str(one.weights("sft-1"))))
    assert (fetched, (fetched / "model.safetensors").read_bytes()) == (other.weights("sft-1"), content)
    assert (other.done("sft-1"), other.rows("rows-1"), other.failure("ppo-1")) == (True, ROWS, "Trübsal")
    assert other.fetch("lab/model@main") == "lab/model@main"


def test_what_models_share_is_in_the_bucket_once_and_comes_with_each(s3, node):
    one, other = node("one"), node("other")
    one.shared.mkdir(parents=True)
    (frozen := one.shared / "a.safetensors").write_bytes(b"frozen")
    shared = {"a.safetensors": frozen}
    for key, targets in (
        ("sft", shared),
        ("ppo", shared | {"sft.safetensors": one.weights("sft") / "sft.safetensors"}),
    ):
        with one.writing(key):
            one.weights(key).mkdir()
            (one.weights(key) / f"{key}.safetensors").write_bytes(key.encode())
            link(one.weights(key), targets)
    assert sum(name.endswith(".safetensors") for name in one.bucket.listing()) == 3
    fetched = Path(other.fetch(str(one.weights("ppo"))))
    assert [file.read_bytes() for file in sorted(fetched.glob("*.safetensors"))] == [
        b"frozen",
        b"ppo",
        b"sft",
    ]
    command = BucketStore.at(s3, "command")
    one.write(OWNED, "")
    with command.locked():
        assert not list(command.root.rglob("*.safetensors")) and command.dependants({"sft"}) == {"ppo"}
        for key, left in ("ppo", 2), ("sft", 0):
            command.remove(command.weights(key))
            command.drop_unshared()
            assert sum(name.endswith(".safetensors") for name in one.bucket.listing()) == left


def test_an_upload_that_breaks_off_leaves_no_step(node, monkeypatch):
    store = node("one")

    def upload(file, *where, sent=store.bucket.client.upload_file):
        if file.endswith("counts.json"):
            raise ConnectionResetError
        sent(file, *where)

    monkeypatch.setattr(store.bucket.client, "upload_file", upload)
    with pytest.raises(ConnectionResetError):
        store.save_rows("rows-1", ROWS, {})
    assert not store.done("rows-1")


def test_a_reader_gets_no_weights_and_forgets_what_was_removed(s3, node):
    command, worker = BucketStore.at(s3, "command"), node("one")
    with command.locked():
        save_weights(worker, "ppo-1-1", b"a")
        save_weights(worker, "ppo-1-10", b"b")
        worker.fail("ppo-1", "cause")
    reader = BucketStore.at(s3, "reader")
    reader.catch_up()
    assert reader.failure_file("ppo-1").exists()
    assert not list(reader.root.rglob("*.safetensors"))
    with command.locked():
        command.clear_failure("ppo-1")
        command.remove(command.folder("ppo-1-1"))
    reader.catch_up()
    assert not reader.failure_file("ppo-1").exists()
    assert [reader.has_weights(key) for key in ("ppo-1-1", "ppo-1-10")] == [False, True]


def test_what_is_not_a_study_is_left_alone(s3):
    bucket = Bucket.at(s3)
    bucket.call("put_object", "thesis.tex", Body="mine")
    with pytest.raises(InputError, match="is not a study folder"), BucketStore.at(s3, "command").locked():
        pass
    assert list(bucket.listing()) == ["thesis.tex"]


def test_a_missing_bucket_and_a_wrong_key_are_named(s3, monkeypatch):
    with pytest.raises(InputError, match=r"s3://nowhere/x.*NoSuchBucket"):
        BucketStore.at("s3://nowhere/x", "reader").catch_up()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="SignatureDoesNotMatch"):
        BucketStore.at(s3, "reader").catch_up()
    with pytest.raises(BucketError):
        BucketStore.at(s3, "worker").done("sft-1")


def test_of_commands_that_start_together_one_gets_the_study(s3, quick_lease):
    bucket = Bucket.at(s3)
    with ExitStack() as held, ThreadPoolExecutor(6) as threads:
        tries = [threads.submit(held.enter_context, lease.leased(bucket, "lock")) for _ in range(6)]
        errors = [type(attempt.exception()) for attempt in tries]
    assert errors.count(InputError) == 5
    assert errors.count(type(None)) == 1
    assert not bucket.listing()


def test_a_dead_commands_lock_lapses_and_one_that_lost_its_lock_stops(s3, quick_lease):
    bucket = Bucket.at(s3)
    bucket.call("put_object", "lock", Body="dead 1")
    with lease.leased(bucket, "lock") as check:
        check()
        bucket.call("put_object", "lock", Body="successor 1")
        with pytest.raises(RunError, match="took over"):
            for _ in range(300):
                time.sleep(0.1)
                check()
    assert bucket.call("get_object", "lock")["Body"].read() == b"successor 1"


def test_a_node_that_missed_an_eviction_is_cleared_at_the_end(s3, node, monkeypatch):
    design = load_design("smoke", ["only=[skew]"])
    _, plan, command = lay_out(design, s3, "command")
    worker, key, calls = node("one"), plan.arms[0].run.model, []

    def on_every_node(function, _, keys, seconds):
        calls.append(keys)
        return [("one", function(worker, keys) if ended else TimeoutError())]

    monkeypatch.setattr(upkeep, "on_every_node", on_every_node)
    monkeypatch.setattr(upkeep, "SECONDS_BETWEEN_EVICTIONS", 0.05)
    worker.root.mkdir(parents=True)
    worker.write(OWNED, "")
    for done in (key, *plan.arms[0].run.checkpoints[-1].measurements.values()):
        save_weights(worker, done, b"a")
    command.catch_up()
    ended = False
    with upkeep.kept_up(plan, design.config, command):
        deadline = time.monotonic() + 30
        while len(calls) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert calls[:2] == [{key}, {key}]
        assert worker.weights(key).exists()
        ended = True
    assert not worker.folder(key).exists()
    assert worker.has_weights(key)


def test_an_outage_of_a_minute_is_waited_out_by_every_thread(s3, monkeypatch):
    bucket, tries, waits = Bucket.at(s3), Counter(), []

    def outage(request, **_):
        tries[request.url] += 1
        if tries[request.url] < bucket.attempts:
            raise EndpointConnectionError(endpoint_url=request.url)

    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=waits.append))
    bucket.client.meta.events.register("before-send.s3.PutObject", outage)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: bucket.call("put_object", name, Body=name), "abcdefgh"))
    assert sorted(bucket.listing()) == list("abcdefgh")
    assert sum(waits) / 8 > 60


def test_earlier_results_open_from_the_bucket_and_a_lost_object_is_named(s3):
    command = BucketStore.at(s3, "command")
    with command.locked():
        shutil.copytree(Path(__file__).parents[1] / "study/format-1", command.root, dirs_exist_ok=True)
        command.share(files_in(command.root))
        earlier = command.set_aside()
    assert earlier == f"{s3}/earlier/1"
    assert {"earlier/1/metrics.csv", "metrics.csv"} & command.bucket.listing().keys() == {
        "earlier/1/metrics.csv"
    }
    key = tiltlab.load(earlier).measurements.key[0]
    command.bucket.call("delete_object", f"steps/{key}/readings.parquet")
    with pytest.raises(InputError, match=f"{key} is damaged"):
        tiltlab.load(s3)


def test_progress_reaches_the_command_and_weights_are_exported_from_the_bucket(s3, tmp_path):
    design = load_design({"model": "tiny", "sft": {"data": "forecasts"}, "only": ["skew"]})
    inputs, plan, store = lay_out(design, s3, "command")
    worker, key = pickle.loads(pickle.dumps(store)), plan.steps[0].key
    with store.locked():
        prepare(design, inputs, plan, store)
        with worker.running(key) as tell:
            tell("halfway")
            store.sync()
        assert store.activity(key) == "halfway"
        save_weights(worker, key, b"weights")
    assert (tiltlab.load(s3).export("sft", tmp_path / "out") / "model.safetensors").read_bytes() == b"weights"
