"""`--notify`: posts results to a webhook. Its URL is a secret, and its failure fails no job."""

import base64
import threading
import time
from contextvars import copy_context
from http.client import HTTPException
from typing import Self
from urllib import request
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit

from shardwright.jobs.fleet.results import Result
from shardwright.jobs.progress import log

ANSWER_SECONDS = 5
PAUSES_SECONDS = (0, 0.5, 2)
"""Before each try."""
LAST_WAIT_SECONDS = 10
"""After the last job, for posts that are under way."""
STOPPED_WAIT_SECONDS = 1


class Notifier:
    """Each post has a thread, so that no job waits for the webhook."""

    def __init__(self) -> None:
        self._posts: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        seconds = STOPPED_WAIT_SECONDS if kind is KeyboardInterrupt else LAST_WAIT_SECONDS
        deadline = time.monotonic() + seconds
        for post in self._posts:
            post.join(max(deadline - time.monotonic(), 0))
        if late := sum(post.is_alive() for post in self._posts):
            log.warning(f"--notify: the webhook has not answered for {late} result(s)")

    def post(self, url: str | None, result: Result) -> None:
        if url:
            arguments = _deliver, url, result.model_dump_json().encode()
            post = threading.Thread(target=copy_context().run, args=arguments, daemon=True)
            post.start()
            self._posts.append(post)


class _NoRedirects(request.HTTPRedirectHandler):
    """One would turn the post into a GET, and could send its password to another host."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _deliver(url: str, body: bytes) -> None:
    """Errors are named only by their types, since their texts may quote the URL."""
    for pause in PAUSES_SECONDS:
        time.sleep(pause)
        try:
            _post(url, body)
            return
        except HTTPError as error:
            cause = f"it answered {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except (OSError, HTTPException, ValueError) as error:
            cause = type(error.reason if isinstance(error, URLError) else error).__name__
    log.warning(f"--notify: the webhook did not take the result ({cause})")


def _post(url: str, body: bytes) -> None:
    """Through urllib, since the other clients log the URLs that they call."""
    parts, headers = urlsplit(url), {"Content-Type": "application/json"}
    user, _, host = parts.netloc.rpartition("@")
    if user:
        pair = unquote(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    post = request.Request(parts._replace(netloc=host).geturl(), body, headers)
    request.build_opener(_NoRedirects).open(post, timeout=ANSWER_SECONDS).close()
