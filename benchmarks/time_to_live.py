"""The time from submission until SmolLM2-135M-Instruct is live, beside version 0.1.0's.

Each release has the default checks and a new home. Both versions use this environment's packages.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import httpx2

from benchmarks import harness
from modelyard.core import machine

MODEL, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2
ROOT, FIRST_VERSION = Path(__file__).parents[1], "5f809e562c08426e8fc4839b807e505c26378f6d"


def time_release(source: Path) -> dict[str, float]:
    """Return the seconds of each stage before promotion, and in all, for this source tree."""
    with tempfile.TemporaryDirectory() as home:
        env = {"MODELYARD_HOME": home, "MODELYARD_API_KEY": harness.KEY, "PYTHONPATH": str(source)}
        argv = [sys.executable, "-m", "modelyard", "serve", "--port", "{port}"]
        headers = {"Authorization": f"Bearer {harness.KEY}"}
        with (
            harness.serving(argv, **env) as server,
            httpx2.Client(base_url=f"{server.url}/api", headers=headers, timeout=600) as api,
        ):
            started = time.perf_counter()
            release = api.post("/releases", json={"spec": {"source": MODEL}}).json()
            while not release["live"]:
                if release["error"]:
                    sys.exit(release["error"]["message"])
                time.sleep(0.25)
                release = api.get(f"/releases/{release['id']}").json()
            total = time.perf_counter() - started
    names = [stage["name"] for stage in release["stages"]]
    gates = release["stages"][: names.index("promote")]
    return {stage["name"]: stage["seconds"] or 0 for stage in gates} | {"until live": total}


def main() -> None:
    print(f"{machine.hardware()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", FIRST_VERSION, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", scratch], check=True)
        sources = {"0.1.0": Path(scratch, "src"), "now": ROOT / "src"}
        seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for _ in range(ROUNDS):
            for version, source in sources.items():
                for step, taken in time_release(source).items():
                    seconds[step][version].append(taken)
    harness.print_header("Step", *sources)
    total = seconds.pop("until live")
    for step, runs in (*seconds.items(), ("until live", total)):
        harness.print_row(step, *(f"{statistics.mean(runs[v] or [0]):.1f}" for v in sources))
    print(f"\nRatio: {statistics.mean(total['0.1.0']) / statistics.mean(total['now']):.2f}")


if __name__ == "__main__":
    main()
