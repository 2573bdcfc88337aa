"""A model behind an OpenAI-compatible server. Each answer is stored as it arrives, and never bought again."""

import hashlib
import json
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from tiltlab.errors import InputError, RunError
from tiltlab.lm.access import client_for, key_variable
from tiltlab.lm.sampler import Query, Reply
from tiltlab.redaction import redacted, without_keys

if TYPE_CHECKING:
    from openai import OpenAI

PATIENCE_SECONDS = 150
"""How long one query waits out rate limits and outages."""
MOST_TRIES = 200
"""For a server that asks for very short waits."""
LONGEST_BACKOFF_SECONDS = 10
TRIES_BEFORE_BLAME = 8
"""Then a trivial prompt tells an outage from a prompt on which the server always fails."""
FEW = 5
"""If this many prompts get no answer, and none has got one, the fault is not in the prompts."""
TEMPERATURE_REFUSED = "the model does not take temperature"


class Endpoint:
    """`address` is `http(s)://host/v1#name`. `cache` is a folder for the replies.

    The key is read from the environment at each use, so an `Endpoint` can be stored, logged or sent anywhere.
    """

    def __init__(
        self, address: str, cache: Path, *, sleep: Callable[[float], None] = time.sleep, transport: Any = None
    ) -> None:
        # No message repeats the address: it may hold a secret.
        try:
            parts = urlsplit(address)
            located = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            located = False
        if not located or not parts.fragment.strip():
            raise InputError(
                "Write an endpoint as http(s)://host/v1#name, with the model's name after the #."
            )
        if "@" in address.rpartition("#")[0] or "?" in address:
            raise InputError(
                "An endpoint's address may not hold a login or a query. Give the key in the environment."
            )
        self.base_url = parts._replace(fragment="").geturl().rstrip("/").removesuffix("/chat/completions")
        self.model = unquote(parts.fragment).strip()
        self.file = Path(cache) / f"{_digest(self.base_url, self.model)}.jsonl"
        self._sleep, self._transport = sleep, transport
        self._length_field = "max_tokens"
        self.on_progress: Callable[[int, int], None] = _untold
        """Is told how many of a call's queries have their reply."""

    def __str__(self) -> str:
        return f"{self.base_url}#{self.model}"

    def replies(self, queries: Sequence[Query], concurrency: int) -> list[Reply]:
        """One for each query, with at most `concurrency` requests in flight. A failure is asked again next time."""
        stored = self._stored()
        known = {query: stored[name] for query in queries if (name := _digest(*astuple(query))) in stored}
        if len(known) < len(distinct := list(dict.fromkeys(queries))):
            self._fetch(distinct, known, concurrency)
        return [known[query] for query in queries]

    def _stored(self) -> dict[str, Reply]:
        stored = {}
        for line in self.file.read_bytes().splitlines() if self.file.exists() else []:
            with suppress(ValueError):  # a line that a crash cut short
                record = json.loads(line)
                if (
                    record["text"] or "failure" in record
                ):  # Before that field, a failure was stored as no text.
                    stored[record["query"]] = Reply(record["text"], record["cut_off"])
        return stored

    def _fetch(self, queries: list[Query], known: dict[Query, Reply], concurrency: int) -> None:
        """Adds to `known` those that it lacks."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        left = [query for query in queries if query not in known]
        self.on_progress(0, len(left))
        writing, stopped = threading.Lock(), threading.Event()

        def fetch(query: Query) -> None:
            if query in known or stopped.is_set():
                return
            try:
                known[query] = reply = self._ask(client, query, stopped)
                if not reply.failure:
                    record = {"query": _digest(*astuple(query)), **asdict(reply)}
                    with writing:
                        # The line break comes first, to close any line that a crash cut short.
                        print("\n" + json.dumps(record), end="", file=file, flush=True)
                        self.on_progress(len(left) - len(queries) + len(known), len(left))
            except BaseException:
                stopped.set()
                raise

        with (
            client_for(self.base_url, self._transport) as client,
            self.file.open("a") as file,
            ThreadPoolExecutor(concurrency) as pool,
        ):
            for temperature in dict.fromkeys(query.temperature for query in queries):
                self._try_out([query for query in queries if query.temperature == temperature], known, fetch)
            fetch(left[0])  # On a resume the try-out may have sent nothing, and a wrong key should cost one.
            try:
                list(pool.map(fetch, left))
            finally:
                stopped.set()  # On a failure or an interrupt, the requests in flight still finish and are stored.

    def _try_out(
        self, queries: list[Query], known: dict[Query, Reply], fetch: Callable[[Query], None]
    ) -> None:
        """Asks a few of one temperature's queries alone, so that what would fail them all costs little."""
        firsts = list({query.prompt: query for query in reversed(queries)}.values())[::-1]
        for query in firsts[:: max(1, len(firsts) // FEW)][:FEW]:  # Neighbours may share a fault.
            fetch(query)
            if _answers(reply := known[query]):
                return
            if reply.failure.startswith(TEMPERATURE_REFUSED):
                known |= {query: reply for query in queries if query not in known}
                return
        if len(firsts) < FEW or any(map(_answers, known.values())):
            return
        if reply.failure:
            raise InputError(
                f"{self} answered none of {FEW} prompts ({reply.failure}). Check the model's name."
            )
        raise InputError(
            f"{self} spent all {query.max_tokens:,} tokens before it answered, on each of {FEW} prompts. "
            "Raise `max_tokens`: `measure.skew.max_tokens`, or for a judge `feedback.rater.judge.max_tokens`."
        )

    def _ask(self, client: OpenAI, query: Query, stopped: threading.Event) -> Reply:
        """The client's own retries are counted, not timed, and miss an error that comes with status 200."""
        waited, tries, answers_others = 0.0, 0, False
        while True:
            try:
                return self._request(client, query)
            except _Refusal as raised:
                refusal = raised  # Told outside this block, since the client's own error may quote the key.
            if not refusal.passes:
                return self._failure(refusal, query)
            if answers_others:
                return Reply("", failure=f"the server fails on it: {refusal.message[:80]}")
            wait = refusal.wait or min(2**tries / 2, LONGEST_BACKOFF_SECONDS)
            waited, tries = waited + wait, tries + 1
            if waited > PATIENCE_SECONDS or tries == MOST_TRIES or stopped.is_set():
                return self._failure(refusal, query)
            self._sleep(wait)
            if tries == TRIES_BEFORE_BLAME and refusal.status != 429:
                with suppress(_Refusal):
                    answers_others = not self._request(client, replace(query, prompt="Reply with: 1")).failure

    def _request(self, client: OpenAI, query: Query) -> Reply:
        import openai

        length: dict[str, Any] = {self._length_field: query.max_tokens}
        try:
            completion = client.chat.completions.create(
                model=self.model,
                messages=[{"role": "user", "content": query.prompt}],
                temperature=query.temperature,
                **length,
            )
        except openai.APIStatusError as error:
            if error.status_code == 400 and "max_tokens" in length and "max_completion_tokens" in str(error):
                self._length_field = "max_completion_tokens"  # OpenAI's reasoning models take no other
                return self._request(client, query)
            raise _Refusal(
                error.body or error, error.status_code, _wait_asked(error.response.headers)
            ) from None
        except openai.OpenAIError as error:
            raise _Refusal(error, 503) from None
        except ValueError:
            completion = None
        choices = getattr(completion, "choices", None)
        choice = choices[0] if choices else None
        if fault := getattr(completion, "error", None) or getattr(choice, "error", None):
            raise _Refusal(fault)
        if choices is None:
            raise RunError(f"{self} did not send a chat completion. Most servers' addresses end in /v1.")
        if choice is None or choice.message is None:
            return Reply("", failure="the reply held no message")
        if choice.finish_reason == "error":
            raise _Refusal("the reply ended in an error")
        content = choice.message.content or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        if choice.finish_reason == "content_filter" and not content:
            return Reply("", failure="the content filter withheld it")
        return Reply(without_keys(content), cut_off=choice.finish_reason in ("length", "content_filter"))

    def _failure(self, refusal: _Refusal, query: Query) -> Reply:
        """A fault of this query alone is its reply. Any other ends the work."""
        status, cause = refusal.status, f"{self} failed: {refusal.message[:300]}."
        if status in (401, 403):
            raise InputError(f"{cause} Check the key in {key_variable(self.base_url)}.")
        if 300 <= status < 400:
            raise InputError(
                f"{self} redirects, and a key is never sent on. Give the address that it leads to."
            )
        if status == 404 or refusal.code == "model_not_found":
            raise InputError(f"{cause} Check the address and the model's name.")
        if status not in (400, 413, 422):
            raise RunError(f"{cause} The replies so far are kept: run it again to go on.")
        if refusal.of_temperature:
            return Reply("", failure=f"{TEMPERATURE_REFUSED} {query.temperature:g}")
        return Reply("", failure=f"HTTP {status}: {refusal.message[:80]}")


class _Refusal(Exception):
    """A server's error. One that came with status 200 may give a status of its own as its `code`."""

    def __init__(self, error: object, status: int | None = None, wait: float = 0) -> None:
        fields = error if isinstance(error, dict) else {}
        self.message = " ".join(redacted(str(fields.get("message") or error)).split()).rstrip(".")
        self.code, self.parameter, self.wait = str(fields.get("code")), fields.get("param"), wait
        unstated = 400 if fields.get("type") == "invalid_request_error" else 502
        self.status = status or (int(self.code) if re.fullmatch(r"[45]\d\d", self.code) else unstated)

    @property
    def passes(self) -> bool:
        return (self.status in (408, 409, 429) or self.status >= 500) and self.code != "insufficient_quota"

    @property
    def of_temperature(self) -> bool:
        """The word alone is not enough: a message may quote the prompt."""
        refuses = r"\b(\w*support\w*|invalid|must|only|allowed|deprecated)\b"
        said = re.search(rf"temperature.{{0,40}}{refuses}|{refuses}.{{0,40}}temperature", self.message, re.I)
        return self.parameter == "temperature" if self.parameter else bool(said)


def _untold(done: int, of: int) -> None:
    """A lambda could not be pickled."""


def _wait_asked(headers: Any) -> float:
    for name, seconds in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) * seconds
    return 0


def _answers(reply: Reply) -> bool:
    """False for a failure, and for a reply that was cut off while the model was still thinking."""
    visible = reply.text.rpartition("</think>")[2].partition("<think>")[0].strip()
    return not reply.failure and bool(visible or not reply.cut_off)


def _digest(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()
