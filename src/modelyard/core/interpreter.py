"""Interpreter settings for the processes that Modelyard owns."""

import atexit
import gc


def collect_garbage_rarely() -> None:
    """Collect reference cycles less often, and not at all when the process exits.

    Large libraries create millions of objects that live as long as the process. By default,
    scanning them took over a quarter of the time of a job that imports transformers.
    """
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
