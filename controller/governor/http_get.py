"""One bounded HTTP request, for the sources that are asked over HTTP."""

import http.client
import re
import urllib.error
import urllib.request
from typing import Annotated

from joulepace.controller.governor.traffic import SourceError
from joulepace.wire.schema import Rule

MAX_ANSWER_BYTES = 1 << 20

Url = Annotated[
    str,
    Rule(
        'a URL such as "http://127.0.0.1:8080", with no password or query in it',
        re.compile(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", re.ASCII).fullmatch,
    ),
]


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: object) -> None:
        return None


# Only the configured address is ever asked: no proxy from the environment, and no redirect.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)


def get(url: str, timeout_s: float) -> tuple[int, str]:
    """The status and the body."""
    try:
        try:
            answer = _OPENER.open(url, timeout=timeout_s)
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            return answer.status, answer.read(MAX_ANSWER_BYTES).decode(errors="replace")
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise SourceError(f"{url.partition('?')[0]} cannot be reached ({reason})") from None
