"""The `modelyard` command."""

import io
import os
import signal
import sys

from modelyard.cli.app import app
from modelyard.cli.output import print_error
from modelyard.core.errors import as_known_error
from modelyard.core.interpreter import collect_garbage_rarely
from modelyard.core.telemetry import NO_TELEMETRY


def main() -> None:
    collect_garbage_rarely()
    os.environ.update(NO_TELEMETRY)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # We report Hub errors ourselves.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The locale may not encode every reply.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Shut down cleanly, as on Ctrl-C.
    try:
        app(prog_name="modelyard")
    except Exception as exception:
        if not (error := as_known_error(exception)):
            raise
        print_error(error, as_json="--json" in sys.argv)
        sys.exit(error.exit_status)
