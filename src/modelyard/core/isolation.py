"""Calls a function in a helper process, which limits its CPU time and memory.

A thread is not enough for work that a user controls: it cannot be stopped, and one operation, such
as a huge power in a template, can hold the GIL for minutes. Helpers are reused between calls.
"""

import atexit
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar, TypeVarTuple

from modelyard.core.errors import Code, ModelyardError

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

MAX_MEMORY_BYTES = 1_000_000_000
_MAX_IDLE_HELPERS = 8
# One thread keeps a numerical library from reserving memory for every core when it is imported.
_HELPER_ENV = {"OPENBLAS_NUM_THREADS": "1"}


class OverLimitError(Exception):
    """The call needed too much time or memory. Its text completes "It needs ..."."""


def call_isolated(seconds: float, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """Return or raise what the function does. This blocks, so never call it on an event loop.

    The function must be importable, and its arguments and result must be picklable.
    """
    for _ in range(2):  # An idle helper may have been killed.
        helper = _take_helper()
        try:
            helper.connection.send((seconds, function, arguments))
            result, error, is_reusable = helper.connection.recv()
        except (EOFError, OSError):
            if (exit_status := helper.close()) == -signal.SIGPROF:
                raise OverLimitError(f"over {seconds:g} s of CPU time") from None
            if exit_status != -signal.SIGABRT:  # Native code aborts if it cannot allocate.
                continue
            result, error, is_reusable = None, MemoryError(), False
        if isinstance(error, MemoryError) or not is_reusable or len(_idle) >= _MAX_IDLE_HELPERS:
            helper.close()
        else:
            _idle.append(helper)
        if isinstance(error, MemoryError):
            raise OverLimitError(f"over {MAX_MEMORY_BYTES / 1e9:g} GB of memory")
        if error:
            raise error
        value: T = result
        return value
    raise ModelyardError(Code.UNAVAILABLE, "A helper process of the server died.", "Try again.")


def give_way_after(seconds: float) -> None:
    """Inside an isolated call, drop to the lowest priority if it takes this much more CPU time."""
    signal.signal(signal.SIGVTALRM, lambda *_: os.nice(19))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)


class _Helper:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _HELPER_ENV,
                process_group=0,  # Ctrl-C is for its parent, whose exit then ends it.
            )

    def close(self) -> int:
        self.connection.close()
        return self._process.wait()


_idle: deque[_Helper] = deque()


def _take_helper() -> _Helper:
    try:
        return _idle.pop()
    except IndexError:
        return _Helper()


@atexit.register
def _close_idle_helpers() -> None:
    while _idle:
        _idle.pop().close()


def _serve(connection: Connection) -> None:
    import resource  # A worker on Windows imports this module, and never starts a helper.

    with suppress(ValueError, OSError):  # macOS does not take this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    with suppress(EOFError, OSError):  # The server is gone, perhaps in the middle of a message.
        priority = os.nice(0)  # A lower one cannot be undone, so such a helper is not reused.
        while True:
            connection.send((*_call(*connection.recv()), os.nice(0) == priority))


def _call(seconds: float, function: Any, arguments: Any) -> tuple[Any, Exception | None]:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # With no handler, its signal ends the process.
    try:
        return function(*arguments), None
    except Exception as error:
        return None, error.with_traceback(None)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
