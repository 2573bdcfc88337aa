"""A model behind an OpenAI-compatible server. Each reply is stored as it arrives, and never bought again."""

import hashlib
import json
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from tiltlab.errors import InputError, RunError
from tiltlab.lm.sampler import Query, Reply

if TYPE_CHECKING:
    from openai import OpenAI

KEY_VARIABLE = "OPENAI_API_KEY"
RETRIES = 8
"""The client waits as long as `Retry-After` says, or else backs off: about 40 seconds in all."""


class Endpoint:
    """`address` is `http(s)://host/v1#name`. `cache` is a folder for the replies.

    The key is read from the environment at each use, so an `Endpoint` can be stored, logged or sent anywhere.
    """

    def __init__(self, address: str, cache: Path) -> None:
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
                f"An endpoint's address may not hold a login or a query. Put the key in {KEY_VARIABLE}."
            )
        self.base_url = parts._replace(fragment="").geturl().rstrip("/").removesuffix("/chat/completions")
        self.model = unquote(parts.fragment).strip()
        self.file = Path(cache) / f"{_digest(self.base_url, self.model)}.jsonl"
        self._length_field = "max_tokens"

    def __str__(self) -> str:
        return f"{self.base_url}#{self.model}"

    def replies(self, queries: Sequence[Query], concurrency: int) -> list[Reply]:
        """One for each query, with at most `concurrency` requests in flight."""
        stored = self._stored()
        if missing := [query for query in dict.fromkeys(queries) if _digest(*astuple(query)) not in stored]:
            self._fetch(missing, concurrency)
            stored = self._stored()
        return [stored[_digest(*astuple(query))] for query in queries]

    def _stored(self) -> dict[str, Reply]:
        stored = {}
        for line in self.file.read_bytes().splitlines() if self.file.exists() else []:
            with suppress(ValueError):  # a line that a crash cut short
                record = json.loads(line)
                stored[record["query"]] = Reply(record["text"], record["cut_off"])
        return stored

    def _fetch(self, queries: list[Query], concurrency: int) -> None:
        from openai import OpenAI

        self.file.parent.mkdir(parents=True, exist_ok=True)
        writing, stopped = threading.Lock(), threading.Event()

        def fetch(query: Query) -> None:
            if stopped.is_set():
                return
            try:
                record = {"query": _digest(*astuple(query)), **asdict(self._ask(client, query))}
                with writing:
                    # The line break comes first, to close any line that a crash cut short.
                    print("\n" + json.dumps(record), end="", file=file, flush=True)
            except BaseException:
                stopped.set()
                raise

        with (
            OpenAI(base_url=self.base_url, api_key=_key() or "none", max_retries=RETRIES) as client,
            self.file.open("a") as file,
            ThreadPoolExecutor(concurrency) as pool,
        ):
            fetch(queries[0])  # alone, so that a wrong name or key costs one request
            # On a failure or an interrupt, the requests in flight still finish and are stored.
            list(pool.map(fetch, queries[1:]))

    def _ask(self, client: OpenAI, query: Query) -> Reply:
        import openai

        length: dict[str, Any] = {self._length_field: query.max_tokens}
        try:
            completion = client.chat.completions.create(
                model=self.model,
                messages=[{"role": "user", "content": query.prompt}],
                temperature=query.temperature,
                **length,
            )
        except (openai.OpenAIError, ValueError) as error:
            status = getattr(error, "status_code", None)
            if status == 400 and "max_tokens" in length and "max_completion_tokens" in str(error):
                self._length_field = "max_completion_tokens"  # OpenAI's reasoning models take no other
                return self._ask(client, query)
            if status == 400 and getattr(error, "code", None) == "content_filter":
                return Reply("")
            cause = f"{self} failed: {_redacted(str(error))[:300].rstrip('.')}."
            # Raised from None: the client's own error may quote the key.
            if status in (401, 403):
                raise InputError(f"{cause} Check the key in {KEY_VARIABLE}.") from None
            if status in (400, 404, 422):
                raise InputError(f"{cause} Check the address and the model's name.") from None
            raise RunError(f"{cause} The replies so far are kept: run it again to go on.") from None
        if (choices := getattr(completion, "choices", None)) is None:
            raise RunError(f"{self} did not send a chat completion. Most servers' addresses end in /v1.")
        if not choices or choices[0].message is None:
            return Reply("")
        content = choices[0].message.content or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        return Reply(_redacted(content), cut_off=choices[0].finish_reason in ("length", "content_filter"))


def _key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _redacted(text: str) -> str:
    """A short key is a local server's placeholder, and could be part of an answer."""
    return text.replace(_key(), "[key]") if len(_key()) >= 6 else text


def _digest(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()
