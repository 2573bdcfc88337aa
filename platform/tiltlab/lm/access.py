"""Which key an endpoint is sent, and a client that sends it nothing else from the environment."""

import os
import re
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from openai import OpenAI

OPENAI_KEY = "OPENAI_API_KEY"
PLAIN_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}


def key_variable(url: str) -> str:
    """The host's own variable if that is set, or if OpenAI's key is not for this host."""
    # A hyphen is doubled, so that a-b.org is not given the key of a.b.org.
    host = re.sub(r"\W", "_", (urlsplit(url).hostname or "").replace("-", "__")).upper()
    own = f"TILTLAB_API_KEY_{host}"
    return OPENAI_KEY if own not in os.environ and _takes_openai_key(url) else own


def client_for(url: str, transport: Any = None) -> OpenAI:
    """It neither retries nor follows a redirect. `transport` stands in for the network."""
    from openai import DefaultHttpxClient, OpenAI

    variable, parts = key_variable(url), urlsplit(url)
    key = os.environ.get(variable, "").strip() or "none"

    def strip(request: Any) -> None:
        """The client adds an organisation, a project and custom headers from the environment."""
        for name in set(request.headers) - PLAIN_HEADERS:
            del request.headers[name]
        request.headers["authorization"] = f"Bearer {key}"

    http = DefaultHttpxClient(
        transport=transport,
        follow_redirects=False,
        trust_env=parts.scheme == "https"
        or not _is_loopback(parts.hostname or ""),  # A proxy would read the key.
        event_hooks={"request": [] if variable == OPENAI_KEY else [strip]},
    )
    return OpenAI(base_url=url, api_key=key, max_retries=0, http_client=http)


def _takes_openai_key(url: str) -> bool:
    scheme, host, _ = origin = _origin(url)
    openais = scheme == "https" and f".{host}".endswith(".api.openai.com")
    return openais or _is_loopback(host) or origin == _origin(os.environ.get("OPENAI_BASE_URL", ""))


def _origin(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url.strip())
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
