"""The failures that Shardwright expects, and explains without a traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from shardwright.redaction import redacted


class ShardwrightError(Exception):
    """A failure whose message is meant for the user. It holds no secret."""

    def __init__(self, message: str) -> None:
        super().__init__(redacted(message))


class InputError(ShardwrightError):
    """The input or the options are refused. The command line exits with 2."""


class UnsupportedError(InputError):
    """A valid setting that the blocks cannot follow. A Hugging Face folder just hands it on."""


class JobError(ShardwrightError):
    """A valid job could not finish. The command line exits with 1."""


@contextmanager
def secrets_hidden() -> Iterator[None]:
    """For the Python API, where a library's own exception may quote a secret."""
    try:
        yield
    except Exception as error:
        if not _quotes_secret(traceback.TracebackException.from_exception(error)):
            raise
        if isinstance(error, ShardwrightError):
            raise error from None
        raise JobError("".join(traceback.format_exception(error))) from None


def _quotes_secret(error: traceback.TracebackException) -> bool:
    text = "".join(error.format_exception_only())
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return redacted(text) != text or bool(earlier and _quotes_secret(earlier))
