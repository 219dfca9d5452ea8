"""Makes one HTTP request, limited in time and size, for nginx and Prometheus."""

import http.client
import re
import time
import urllib.error
import urllib.request
from typing import Annotated

from joulepace.common.schema import Rule, as_text
from joulepace.controller.governor.traffic import SourceError

MAX_ANSWER_BYTES = 1 << 20

Url = Annotated[
    str,
    Rule(
        'a URL such as "http://127.0.0.1:8080", with no password or query in it',
        re.compile(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", re.ASCII).fullmatch,
    ),
]


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """This handler follows no redirect, so that only the configured address is contacted."""

    def redirect_request(self, *arguments: object) -> None:
        return None


# Only the configured address is ever asked: no proxy from the environment, and no redirect.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)


def get(url: str, timeout_s: float) -> tuple[int, str]:
    """Return the status and the body of the answer, whatever its status. Raises `SourceError`."""
    address = url.partition("?")[0]
    deadline_s = time.monotonic() + timeout_s
    try:
        try:
            answer = _OPENER.open(url, timeout=timeout_s)
        except urllib.error.HTTPError as error:
            answer = error
        body = bytearray()
        with answer:
            # The body is read in parts, since the socket's timeout starts again with every byte.
            while part := answer.read1(1 << 16):
                body += part
                if len(body) > MAX_ANSWER_BYTES:
                    limit = f"{MAX_ANSWER_BYTES >> 20} MiB"
                    raise SourceError(f"{address} sends more than the limit of {limit}")
                if time.monotonic() > deadline_s:
                    raise SourceError(f"{address} did not answer within {timeout_s:g} s")
        return answer.status, body.decode(errors="replace")
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = as_text(getattr(error, "reason", error))[:200]
        raise SourceError(f"{address} cannot be reached ({reason})") from None
