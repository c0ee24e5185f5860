"""Reading a dataset on the server, for a browser that uploaded it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# This is None unless an upload is being read.
upload_notices = ContextVar[list[str] | None]("upload_notices", default=None)


@contextmanager
def reading_upload() -> Iterator[list[str]]:
    """Let no row open another file, and collect the notices that would otherwise be logged."""
    token = upload_notices.set(notices := list[str]())
    try:
        yield notices
    finally:
        upload_notices.reset(token)
