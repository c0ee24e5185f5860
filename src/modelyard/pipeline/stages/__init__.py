"""The stages, in order, one module each. Any of them can run twice without harm."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from modelyard.pipeline.run import Run, Skipped
from modelyard.pipeline.stages import deploy, fetch, package, promote, store, stress, tune, verify


class Stage(NamedTuple):
    run: Callable[[Run], Awaitable[str | Skipped]]
    check: str | None = None  # the evidence that it leaves


STAGES = {
    "fetch": Stage(fetch.fetch),
    "package": Stage(package.package),
    "store": Stage(store.store),
    "tune": Stage(tune.tune),
    "verify": Stage(verify.verify, verify.CHECK),
    "deploy": Stage(deploy.deploy),
    "stress": Stage(stress.stress, stress.CHECK),
    "promote": Stage(promote.promote),
}
