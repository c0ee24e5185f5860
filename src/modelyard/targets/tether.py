"""Runs a command for only as long as our standard input is open.

The server holds the other end, and the system closes it however the server ends. This script
uses the standard library alone, so that it starts at once.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading

_PR_SET_PDEATHSIG = 1


def _die_with_tether() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _end_when_released(child: subprocess.Popen[bytes]) -> None:
    os.read(0, 1)
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(child.pid)], check=False)
    else:
        os.killpg(0, signal.SIGKILL)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # the child gets its own; wait for it
    try:
        child = subprocess.Popen(
            sys.argv[1:],
            stdin=subprocess.DEVNULL,
            preexec_fn=_die_with_tether if sys.platform == "linux" else None,
        )
    except OSError as error:
        sys.exit(f"Cannot run {sys.argv[1]}: {error.strerror}")
    threading.Thread(target=_end_when_released, args=(child,), daemon=True).start()
    status = child.wait()
    if status < 0:  # end as the child did
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main()
