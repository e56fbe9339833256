"""Progress reporting for long operations. Warnings go to the `dbscan_db` logger."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

log = logging.getLogger("dbscan_db")

Advance = Callable[[float], None]
Listener = Callable[[str, float | None], AbstractContextManager[Advance]]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def track_step(description: str, total: float | None = None) -> AbstractContextManager[Advance]:
    """Return a context manager for one step. It yields a thread-safe callback that takes each amount done."""
    listener = _listener.get()
    return listener(description, total) if listener else nullcontext(lambda amount: None)


@contextmanager
def use_listener(listener: Listener | None) -> Iterator[None]:
    """Send progress to `listener` within the block, or discard it if `listener` is None."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
