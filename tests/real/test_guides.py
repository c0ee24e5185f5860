"""The guides, followed as they are written, with real models."""

import csv
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.fixtures import ROOT
from tests.support.servers import environment, eventually, server_in

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SLOW_CHECKS = "fidelity", "stress", "safety", "profile"
BLOCK = re.compile(r"(?:`([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def follow(guide, folder, *flags, without):
    """Run a guide's commands and return their output. A worker gets a home of its own.

    Each release gets the `flags`, and skips the checks in `without`. Those take minutes on real
    models, and test_main_job.py and test_encoders.py run them all.
    """
    (wrapper := folder / "bin" / "modelyard").parent.mkdir()
    flags = " ".join([*flags, *(f"--set=checks.{check}.enabled=false" for check in without)])
    wrapper.write_text(
        f'#!/bin/sh\n[ "$1" = release ] && set -- "$@" {flags}\n'
        f'exec {sys.executable} -m modelyard "$@"\n'
    )
    wrapper.chmod(0o755)
    path = os.pathsep.join(
        map(str, (wrapper.parent, Path(sys.executable).parent, os.environ["PATH"]))
    )
    variables, printed = {"PATH": path, "ADDRESS": "127.0.0.1", "MODELYARD_API_KEY": None}, ""
    with ExitStack() as terminals:
        for name, language, text in BLOCK.findall((ROOT / "docs" / guide).read_text()):
            home = folder / ("other" if "modelyard worker" in text else "home")
            how = {"cwd": folder, "env": environment(home, variables), "text": True}
            if language != "sh":
                (folder / name).write_text(text)
            elif "# leave it running" in text:
                process = subprocess.Popen(["bash", "-c", f"exec env {text}"], **how)
                terminals.callback(terminals.enter_context(process).terminate)
                eventually(lambda: server_in(folder / "home"))
            else:
                done = subprocess.run(["bash", "-euc", text], capture_output=True, **how)
                print(text, done.stderr, done.stdout, sep="\n")
                assert done.returncode == ("# exits 1" in text)
                printed += done.stdout + (done.stderr if done.returncode else "")
    return printed


def test_a_fine_tuner_sees_a_bad_adapter_stopped_then_compares_and_rolls_back(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    printed = follow("guide-finetune.md", tmp_path, "--engine=openvino", without=SLOW_CHECKS)

    assert re.search(r"The eval score fell from [\d.]+% to 0.0% on 12 cases", printed)
    assert "Security" in printed
    assert "support-bot: 1 vote; promotion is arena." in printed
    assert "support-bot:v3 is live.\nsupport-bot:v1 is live." in printed
    left, right = re.search(r"(.*)\n---\n(.*)", printed).groups()  # Equal replies make no pair.
    assert '"chosen"' in (tmp_path / "pairs.jsonl").read_text() or left == right


def test_an_engineer_serves_a_tagger_behind_a_flow_and_gates_it(tmp_path):
    printed = follow("guide-tagger.md", tmp_path, without=["fidelity", "profile"])

    assert '"[PER] went to [LOC]."' in printed
    assert 'failures="0"' in (tmp_path / "report.xml").read_text()


def test_a_researcher_runs_a_batch_on_another_machine(tmp_path):
    printed = follow("guide-batch.md", tmp_path, "--engine=openvino", without=SLOW_CHECKS)

    with (tmp_path / "answers.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["custom_id"], bool(row["output"])) for row in csv.DictReader(file)]
    assert rows == [("tides", True), ("salt", True)]
    assert re.search(r"lab-pc on .* 1 valid", printed)
