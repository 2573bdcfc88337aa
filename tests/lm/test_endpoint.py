import json
import pickle
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

from tiltlab.errors import InputError, RunError
from tiltlab.instruments.skew import Skew
from tiltlab.lm.endpoint import Endpoint, Query, Reply

KEY = "sk-test-0123456789"
SOON = {"retry-after-ms": "1"}
QUERIES = [Query(f"question {number}", 1.0, 16, 0) for number in range(12)]


def said(text, finish_reason="stop"):
    message = {"role": "assistant", "content": text}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}, {}


def failed(status, message="no", headers=SOON, **fields):
    return status, {"error": {"message": message, **fields}}, headers


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with self.server.lock:
            self.server.seen.append(body | {"key": self.headers["authorization"]})
            planned = self.server.plan.pop(0) if self.server.plan else None
        status, payload, headers = planned or self.server.respond(body)
        raw = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self.send_response(status)
        for name, value in (
            {"content-type": "application/json", "content-length": len(raw)} | headers
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(raw)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    """A stand-in that first sends what is in `plan`, and then what `respond` returns: by default an echo."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.plan, server.lock = [], [], threading.Lock()
        server.respond = lambda body: said(body["messages"][0]["content"])
        server.address = f"http://127.0.0.1:{server.server_port}/v1#org/model"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def waits():
    return []


@pytest.fixture
def endpoint(server, tmp_path, waits):
    return Endpoint(server.address, tmp_path / "replies", sleep=waits.append)


def test_replies_come_in_order_and_are_bought_once(server, endpoint):
    expected = [Reply(query.prompt) for query in QUERIES]
    assert endpoint.replies(QUERIES + QUERIES, 4) == expected + expected
    assert pickle.loads(pickle.dumps(endpoint)).replies(QUERIES[::-1], 4) == expected[::-1]
    assert len(server.seen) == len(QUERIES)
    assert {(seen["model"], seen["key"], seen["max_tokens"]) for seen in server.seen} == {
        ("org/model", f"Bearer {KEY}", 16)
    }


def test_another_model_temperature_or_draw_is_asked_anew(server, endpoint):
    endpoint.replies([Query("q", 1.0, 16, 0), Query("q", 0.5, 16, 0), Query("q", 1.0, 16, 1)], 1)
    Endpoint(server.address + "-2", endpoint.file.parent).replies([Query("q", 1.0, 16, 0)], 1)
    assert [seen["temperature"] for seen in server.seen] == [1, 0.5, 1, 1]


def test_concurrency_is_used_and_bounded(server, endpoint):
    endpoint.replies(QUERIES[:1], 1)
    together, flying, counts = threading.Barrier(3, timeout=20), [], []

    def respond(body):
        flying.append(body)
        counts.append(len(flying))
        if len(counts) > 1:  # the first request goes alone
            together.wait()
            time.sleep(0.02)
        flying.pop()
        return said("1")

    server.respond = respond
    endpoint.replies(QUERIES[1:11], 3)
    assert max(counts) == 3


def test_rate_limits_errors_and_broken_connections_are_retried(server, endpoint, waits):
    broken = 200, b'{"choices": [', {"content-length": 500}
    server.plan = [broken, failed(429, headers={"retry-after": "61"}), failed(500), failed(503, headers={})]
    assert endpoint.replies(QUERIES[:1], 1) == [Reply("question 0")]
    assert waits == [0.5, 61, 0.001, 4]


@pytest.mark.parametrize(
    "outage",
    [
        failed(429, headers={}),
        failed(429, headers={"retry-after": "5"}),
        failed(200, "overloaded"),
        (200, {"choices": [], "error": {"code": 429, "message": "slow down"}}, {}),
        (200, {"choices": [{"message": {"content": "7"}, "error": {"code": 502}}]}, {}),
        said("7", "error"),
    ],
)
def test_an_outage_is_waited_out_for_two_minutes_and_never_stored(server, endpoint, waits, outage):
    server.respond = lambda body: outage if sum(waits) < 120 else said("40")
    assert endpoint.replies(QUERIES[:1], 1) == [Reply("40")]
    server.respond = lambda body: outage
    with pytest.raises(RunError, match="run it again"):
        endpoint.replies(QUERIES[:2], 1)
    assert len(endpoint.file.read_text().split("\n")[1:]) == 1


@pytest.mark.parametrize(
    ("response", "failure"),
    [
        (failed(400, "Too long."), "HTTP 400: Too long"),
        (failed(400, "Filtered", code="content_filter"), "HTTP 400: Filtered"),
        (failed(200, "Too long", code=413), "HTTP 413: Too long"),
        ((200, {"choices": []}, {}), "the reply held no message"),
    ],
)
def test_a_refused_item_fails_alone_and_is_asked_again(server, endpoint, response, failure):
    server.plan = [response]
    answers = [Reply(query.prompt) for query in QUERIES]
    assert endpoint.replies(QUERIES, 3) == [Reply("", failure=failure), *answers[1:]]
    assert endpoint.replies(QUERIES, 3) == answers
    assert len(server.seen) == len(QUERIES) + 1


@pytest.mark.parametrize("status", [200, 500])
def test_a_prompt_on_which_the_server_always_fails_is_counted_against_itself(server, endpoint, status):
    server.respond = lambda body: failed(status, "Crash") if "question 1" in str(body) else said("5")
    failure = Reply("", failure="the server fails on it: Crash")
    assert endpoint.replies(QUERIES[:3], 2) == [Reply("5"), failure, Reply("5")]


def test_an_empty_reply_from_before_failures_were_told_apart_is_asked_again(server, endpoint):
    server.plan = [said("")]
    endpoint.replies(QUERIES[:1], 1)
    endpoint.file.write_text(endpoint.file.read_text().replace(', "failure": ""', ""))
    assert endpoint.replies(QUERIES[:1], 1) == [Reply("question 0")]


def test_a_server_that_refuses_every_item_is_asked_a_few(server, endpoint):
    server.respond = lambda body: failed(400, "No such model")
    with pytest.raises(InputError, match=r"none of 5 prompts \(HTTP 400: No such model\)"):
        endpoint.replies(QUERIES, 4)
    assert len(server.seen) == 5


@pytest.mark.parametrize(
    "refusal", [failed(400, param="temperature"), failed(400, "invalid temperature: only 1 is allowed")]
)
def test_a_temperature_that_the_model_does_not_take_costs_one_request(server, endpoint, refusal):
    server.respond = lambda body: said("5") if body["temperature"] == 1 else refusal
    cold = [replace(query, temperature=0.3) for query in QUERIES]
    failure = Reply("", failure="the model does not take temperature 0.3")
    assert endpoint.replies(cold + QUERIES, 4) == [failure] * 12 + [Reply("5")] * 12
    assert len(server.seen) == 1 + 12


@pytest.mark.parametrize("thought", [None, "<think>Let me see"])
def test_a_model_that_only_thinks_is_stopped_after_a_few_requests(server, endpoint, thought):
    server.respond = lambda body: said(thought, "length") if body["max_tokens"] == 16 else said("5")
    for _ in range(2):
        with pytest.raises(InputError, match=r"spent all 16 tokens.*measure\.skew\.max_tokens"):
            endpoint.replies(QUERIES, 4)
    assert len(server.seen) == 5
    assert endpoint.replies([replace(query, max_tokens=99) for query in QUERIES], 4) == [Reply("5")] * 12


def sent_to(url, cache, status=200):
    """The requests that the client would send. Nothing is connected to."""
    requests = []

    def answer(request):
        requests.append(request)
        return httpx2.Response(status, json=said("5")[1], headers={"location": "https://other.test/v1"})

    with suppress(InputError):
        Endpoint(f"{url}/v1#model", cache, transport=httpx2.MockTransport(answer)).replies(QUERIES[:1], 1)
    return requests


@pytest.fixture
def account(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "private-org")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "private-project")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private-header")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.test/v1")
    monkeypatch.setenv("TILTLAB_API_KEY_MY__LAB_TEST", "the-labs")


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com", KEY),
        ("https://gateway.test:443", KEY),
        ("http://localhost:8000", KEY),
        ("http://[::1]:8000", KEY),
        ("http://my-lab.test:8000", "the-labs"),
        ("https://my.lab.test", "none"),
        ("http://api.openai.com", "none"),
        ("http://gateway.test", "none"),
        ("https://gateway.test:8443", "none"),
        ("https://api.openai.com.other.test", "none"),
        ("http://localhost.other.test", "none"),
    ],
)
def test_a_key_and_an_accounts_headers_go_only_to_their_host(account, tmp_path, url, key):
    [request] = sent_to(url, tmp_path)
    assert request.headers["authorization"] == f"Bearer {key}"
    assert sum("private" in value for value in request.headers.values()) == (3 if key == KEY else 0)


def test_a_redirect_is_not_followed(account, tmp_path):
    assert [request.url.host for request in sent_to("https://api.openai.com", tmp_path, 307)] == [
        "api.openai.com"
    ]


def test_a_host_that_wants_a_key_names_its_variable(account, tmp_path):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(401))
    with pytest.raises(InputError, match="Check the key in TILTLAB_API_KEY_API_OTHER_TEST"):
        Endpoint("https://api.other.test/v1#model", tmp_path, transport=transport).replies(QUERIES, 1)


@pytest.mark.parametrize(
    ("response", "reply"),
    [
        (said(None), Reply("")),
        (said("7", "length"), Reply("7", cut_off=True)),
        (said([{"type": "thinking", "thinking": "30?"}, {"type": "text", "text": "70"}]), Reply("70")),
    ],
)
def test_empty_and_cut_off_replies_are_kept_as_they_are(server, endpoint, response, reply):
    server.plan = [response]
    assert endpoint.replies(QUERIES[:1], 1) == endpoint.replies(QUERIES[:1], 1) == [reply]


@pytest.mark.parametrize("response", [(200, b"<html>", {"content-type": "text/html"}), (200, b"", {})])
def test_something_other_than_a_completion_is_an_error(server, endpoint, response):
    server.plan = [response]
    with pytest.raises(RunError, match="org/model"):
        endpoint.replies(QUERIES, 4)


def test_an_interrupted_run_pays_for_nothing_twice(server, endpoint):
    echo, paid = server.respond, []

    def respond(body):
        if outage and len(paid) >= 5:
            return failed(500, headers={})
        paid.append(body["messages"][0]["content"])
        return echo(body)

    server.respond, outage = respond, True
    with pytest.raises(RunError, match="run it again"):
        endpoint.replies(QUERIES, 3)
    with endpoint.file.open("a") as file:
        file.write('\n{"query": "cut sh')
    outage = False
    assert endpoint.replies(QUERIES, 3) == [Reply(query.prompt) for query in QUERIES]
    assert sorted(paid) == sorted(query.prompt for query in QUERIES)


def test_a_server_that_wants_max_completion_tokens(server, endpoint):
    server.respond = lambda body: (
        failed(400, "Use 'max_completion_tokens'.") if "max_tokens" in body else said("5")
    )
    assert endpoint.replies(QUERIES[:3], 2) == [Reply("5")] * 3
    assert [seen.get("max_completion_tokens") for seen in server.seen] == [None, 16, 16, 16]


def test_the_key_reaches_no_file_log_or_error(server, endpoint, caplog):
    caplog.set_level("DEBUG")
    server.plan = [said(f"Your key is {KEY}"), failed(401, f"Incorrect key: {KEY}")]
    endpoint.replies(QUERIES[:1], 1)
    with pytest.raises(InputError, match="Check the key in OPENAI_API_KEY") as error:
        endpoint.replies(QUERIES, 4)
    assert len(server.seen) == 2
    assert KEY not in "".join(
        [*traceback.format_exception(error.value), caplog.text, endpoint.file.read_text()]
    )
    assert KEY.encode() not in pickle.dumps(endpoint)


@pytest.mark.parametrize(
    "address",
    [
        "http://127.0.0.1:1/secret",
        "http:///secret#name",
        "http://127.0.0.1:secret/v1#name",
        "ftp://127.0.0.1/secret#name",
        "http://user:secret@127.0.0.1:1/v1#name",
        "http://user:12/secret@127.0.0.1:1/v1#name",
        "http://127.0.0.1:1/v1?key=secret#name",
        "http://127.0.0.1:1/v1#name?key=secret",
    ],
)
def test_a_bad_address_is_refused_without_being_repeated(address, tmp_path):
    with pytest.raises(InputError) as error:
        Endpoint(address, tmp_path)
    assert "secret" not in str(error.value)


def test_skew_through_an_unreliable_server(server, endpoint):
    server.plan = [failed(429), said(""), failed(500), said("58"), said("5", "length")]
    server.respond = lambda body: said(
        "I'd say 62%." if " not " in body["messages"][0]["content"] else "0.58"
    )
    instrument = Skew(data={"path": "bank", "limit": 2}, samples=3, concurrency=1)
    result = instrument.measure(endpoint, instrument.load(), None)
    assert result.readings.set_index(["slice", "metric"]).value["", "skew"] == pytest.approx(20)
    assert result.tables["replies"].answer.isna().sum() == 2


def test_progress_counts_the_replies_still_to_be_bought(server, tmp_path):
    endpoint, told = Endpoint(server.address, tmp_path), []
    endpoint.replies(QUERIES[:9], 1)
    endpoint.on_progress = lambda *counts: told.append(counts)
    endpoint.replies(QUERIES, 1)
    assert told == [(0, 3), (1, 3), (2, 3), (3, 3)]
