"""Interpreter settings for the processes that Modelyard owns."""

import atexit
import gc
import sys


def collect_garbage_rarely() -> None:
    """Collect reference cycles less often, and not at all when the process exits.

    Large libraries create millions of objects that live as long as the process. By default,
    scanning them took over a quarter of the time of a job that imports transformers.
    """
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def tune_for_serving() -> None:
    """Keep the event loop responsive. Call this once the server's modules are imported.

    Requests make many short-lived objects, and default collection took a fifth of their time.
    """
    sys.setswitchinterval(0.0005)  # How long a busy thread can keep the event loop waiting.
    gc.freeze()
    gc.set_threshold(20_000)
