import subprocess
import sys

import psutil
import pytest

from modelyard.core import machine
from modelyard.core.settings import Settings
from modelyard.doctor import builds, resources
from modelyard.engines.llamacpp import LlamaCpp
from tests.support.mock_server import mock_server
from tests.support.packaged import Packaged
from tests.support.servers import eventually, modelyard

START_ORPHANS = """
import os, subprocess, sys
from modelyard.core.processes import ownership_env
for home in sys.argv[1:]:
    env = os.environ | ownership_env(home)
    print(subprocess.Popen(["sleep", "999"], env=env, stdout=subprocess.DEVNULL).pid)
"""


def run_doctor(home, *flags, hub=200):
    with mock_server(lambda request: (hub, {})) as (url, requests):
        result = modelyard(
            "doctor",
            "--json",
            *flags,
            home=home,
            env={"HF_ENDPOINT": url, "HF_TOKEN": "hf_secret", "HF_HUB_OFFLINE": None},
        )
    assert [request.headers["Authorization"] for request in requests] == [None]
    assert all(
        bool(each["remedy"]) == (each["level"] in ("warning", "problem"))
        for each in result.json["findings"]
    )
    return result.returncode, {each["name"]: each for each in result.json["findings"]}


@pytest.mark.slow
def test_doctor_finds_damage_and_fix_kills_only_this_homes_orphans(tiny, tmp_path):
    home, packaged = tmp_path / "home", Packaged(tiny(), tmp_path)
    home.mkdir()
    packaged.store.root.rename(home / "artifacts")
    status, healthy = run_doctor(home)
    assert (status, healthy["artifacts"]["summary"][:10]) == (0, "1 artifact")
    assert set(healthy) >= {
        "disk",
        "memory",
        "cores",
        "processor",
        "llamacpp",
        "onnx",
        "GPU",
        "leftovers",
        "database",
        "hub",
    }
    (weights,) = home.glob("artifacts/sha256/*/*.gguf")
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    (home / "modelyard.db").write_text("not a database" * 100)
    started = subprocess.run(
        [sys.executable, "-c", START_ORPHANS, home, tmp_path / "other"],
        stdout=subprocess.PIPE,
        check=True,
    )
    ours, theirs = (psutil.Process(int(pid)) for pid in started.stdout.split())

    try:
        status, damaged = run_doctor(home, hub=503)
        _, fixed = run_doctor(home, "--fix")

        assert status == 3
        assert [
            damaged[name]["level"] for name in ("artifacts", "database", "leftovers", "hub")
        ] == ["problem", "problem", "warning", "warning"]
        assert fixed["leftovers"]["level"] == "fixed"
        assert fixed["leftovers"]["summary"] == f"Killed sleep ({ours.pid})."
        eventually(lambda: not ours.is_running() or ours.status() == "zombie")
        assert (theirs.status(), weights.exists()) == ("sleeping", True)
    finally:
        theirs.kill()


def test_a_build_without_the_cpus_simd_instructions_is_a_warning(llama_cpp):
    def finding(**settings):
        return next(
            each for each in builds.check_engines(Settings(**settings)) if each.name == "llamacpp"
        )

    bundled, generic, missing = (
        finding(),
        finding(llama_server=str(llama_cpp / "llama-server")),
        finding(llama_server="/nowhere/llama-server"),
    )

    assert (bundled.level, missing.level) == ("ok", "problem")
    # conda-forge's build uses no AVX instructions.
    assert generic.level == ("warning" if "avx2" in machine.cpu_flags() else "ok")


def test_a_misspelled_llama_server_is_probed_itself_and_not_by_its_library(tmp_path):
    (tmp_path / "libggml-cpu.so").touch()
    program = str(tmp_path / "lama-server")

    assert LlamaCpp(Settings(llama_server=program)).probe_command() == [program, "--version"]


def test_reserved_but_unused_huge_pages_are_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(resources, "HUGE_PAGES", tmp_path / "enabled")
    resources.MEMINFO.write_text(
        "MemTotal: 16000000 kB\nHugePages_Free: 4096\nHugepagesize: 2048 kB\n"
    )
    resources.HUGE_PAGES.write_text("always [madvise] never\n")

    (finding,) = resources.check_huge_pages()

    assert finding.level == "warning"
    assert finding.summary.startswith("8.6 GB is reserved")
