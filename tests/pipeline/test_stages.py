"""Whole releases of tiny checkpoints, with real jobs and the real engine."""

import json
import os

import pytest

from modelyard import ModelyardError
from modelyard.core import machine
from tests.support import checkpoints
from tests.support.checkpoints import edit_json, edit_weights
from tests.support.servers import (
    BRIEFLY,
    LATER_STAGES,
    ROUNDED,
    STAGES,
    UNCHECKED,
    engines_of,
    eventually,
    running,
    statuses,
)


def test_a_release_passes_every_stage_and_keeps_its_evidence(yard, checkpoint, name):
    edit_json(checkpoint / "config.json", rms_norm_eps=2e-6)

    release = yard.client.release(checkpoint, name=name)

    assert (release.id, release.status, release.live, release.share) == (
        f"{name}:v1",
        "deployed",
        True,
        100,
    )
    assert list(statuses(release)) == STAGES + LATER_STAGES
    assert statuses(release) == dict.fromkeys(STAGES + LATER_STAGES, "done") | dict.fromkeys(
        ["tune", "eval", "sanity", "safety", "profile"], "skipped"
    )
    assert (release.task, release.engine, release.context, release.slots) == (
        "chat",
        "llamacpp",
        256,
        4,
    )
    assert [release.checks[c].verdict for c in ("fidelity", "stress")] == ["passed", "measured"]
    assert release.checks["fidelity"].hardware == machine.hardware()
    assert [(event.status, event.by) for event in release.history] == [
        ("pending", "admin"),
        ("deployed", "pipeline"),
        ("deployed", "pipeline"),
    ]
    folder = yard.home / "artifacts" / "sha256" / release.artifact.digest.removeprefix("sha256:")
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["source"], manifest["recipe"]["quant"]) == (str(checkpoint), "q8_0")
    assert eventually(lambda: not list((yard.home / "artifacts" / "work").iterdir()))


def test_new_settings_skip_packaging_and_verifying_and_share_the_replica(yard, tiny, name):
    first = yard.client.release(tiny(), name=name)
    engines = set(yard.engines(first))  # other tests may run this artifact too

    second = yard.client.release(tiny(), name=name, generation={"temperature": 0})

    assert (second.id, second.live, yard.client.show(first.id).live) == (f"{name}:v2", True, False)
    assert [statuses(second)[stage] for stage in STAGES[:5]] == ["skipped"] * 5
    assert second.checks["fidelity"].metrics == first.checks["fidelity"].metrics
    assert set() < set(yard.engines(first)) <= engines
    assert yard.ask(name).choices[0].message == yard.ask(name).choices[0].message


def test_repeating_a_spec_returns_its_release_until_the_checkpoint_changes(yard, checkpoint, name):
    first = yard.client.release(checkpoint, name=name)

    assert yard.client.release(checkpoint, name=name).id == first.id
    (checkpoint / "chat_template.jinja").write_text("{{ messages[0].content }}")
    changed = yard.client.release(checkpoint, name=name, wait=False)
    assert changed.id == f"{name}:v2"
    yard.client.cancel(changed.id)


def test_each_release_judges_kept_figures_by_its_own_limit(yard, tiny, name):
    passed = yard.client.release(tiny(), name=name)

    failed = yard.client.release(tiny(), name=name, checks={"fidelity": {"max_kl": 1e-9}})

    assert (failed.status, failed.error.code) == ("failed", "check_failed")
    assert failed.checks["fidelity"].metrics == passed.checks["fidelity"].metrics
    assert yard.served_by(name) == passed.id


def test_a_failed_release_cleans_up_keeps_its_evidence_and_leaves_the_live_one(yard, tiny, name):
    live = yard.client.release(tiny(), name=name)

    failed = yard.client.release(tiny(), name=name, quant="q4_0", calibration=ROUNDED)

    assert (failed.status, failed.live, statuses(failed)["verify"]) == ("failed", False, "failed")
    assert failed.checks["fidelity"].metrics["kl"] > 0.05
    assert "--quant q8_0" in failed.error.hint
    assert any("over the limit" in line.text for line in yard.client.logs(failed.id))
    assert eventually(lambda: not yard.engines(failed))
    assert yard.served_by(name) == live.id


def test_an_impossible_latency_fails_after_three_attempts(yard, tiny, name):
    release = yard.client.release(tiny(), name=name, checks={"stress": {"max_latency": 1e-6}})

    assert (release.status, release.checks["stress"].verdict) == ("failed", "failed")
    assert len(release.checks["stress"].details["latencies"]) == 15


def test_a_jobs_refusal_becomes_the_releases_error(yard, checkpoint, name):
    edit_weights(checkpoint, lambda weights: weights["model.norm.weight"].fill_(float("nan")))

    release = yard.client.release(checkpoint, name=name)

    assert (statuses(release)["package"], release.error.code) == ("failed", "invalid_checkpoint")
    assert "norm.weight contains NaN" in release.error.message


@pytest.mark.slow
def test_an_engine_that_cannot_start_is_an_error_and_a_retry_goes_on_from_there(
    tiny, fake, tmp_path
):
    fake.behave(fail_to_start=True)
    with running(tmp_path / "home", llama_server=fake.program) as yard:
        unverified = yard.client.release(tiny(), name="a")
        failed = yard.client.release(tiny(), name="b", checks=UNCHECKED)
        fake.behave()
        retried = yard.client.wait(yard.client.retry(failed.id).id)

    assert (unverified.status, unverified.checks["fidelity"].verdict) == ("failed", "error")
    assert statuses(failed)["deploy"] == "failed"
    assert "would not load the model" in failed.error.message
    assert (retried.status, retried.error, retried.stages[:5]) == (
        "deployed",
        None,
        failed.stages[:5],
    )


@pytest.mark.slow
def test_when_memory_is_short_the_replica_and_the_original_take_turns(tiny, tmp_path):
    with running(tmp_path / "home", memory_gb=0.5) as yard:
        release = yard.client.release(tiny(), name="a", wait=False)
        eventually(
            lambda: any("one at a time" in line.text for line in yard.client.logs(release.id))
        )
        eventually(lambda: not engines_of(yard.home))
        assert statuses(yard.client.show(release.id))["verify"] == "running"
        assert yard.client.wait(release.id).checks["fidelity"].verdict == "passed"

        with pytest.raises(ModelyardError, match="the other releases leave"):
            yard.client.release(tiny(), name="b", slots=1, checks=UNCHECKED)
        assert yard.served_by("a") == release.id


def test_a_full_disk_is_refused_before_a_release_exists(yard, tiny, name, monkeypatch):
    monkeypatch.setattr(machine, "free_disk", lambda folder: (0, 1000))

    with pytest.raises(ModelyardError, match=r"on the disk.*1 kB free"):
        yard.client.release(tiny(), name=name, quant="f16")
    assert name not in [model.name for model in yard.client.models()]


@pytest.mark.slow
def test_auto_takes_the_smallest_that_passes_and_shows_what_each_scored(
    yard, tiny, name, monkeypatch
):
    monkeypatch.setenv("PATH", os.defpath)

    release = yard.client.release(tiny(), name=name, quant="auto", calibration=ROUNDED)

    outcomes = {candidate.quant: candidate.outcome for candidate in release.candidates}
    assert outcomes == {
        **dict.fromkeys(("q4_0", "q5_0"), "failed"),
        **dict.fromkeys(("q4_k_m", "q5_k_m", "q6_k"), "skipped"),
        "q8_0": "passed",
        "bf16": "untried",
    }
    scores = [candidate.kl for candidate in release.candidates if candidate.kl]
    assert scores == sorted(scores, reverse=True)
    assert (release.status, release.artifact.quant) == ("deployed", "q8_0")
    report = yard.run("show", release.id).stdout
    assert "llama-quantize" in report
    assert f"{scores[0]:.2g}" in report


@pytest.mark.slow
def test_auto_mixes_calibrated_types_that_the_fast_engine_runs(yard, tiny, name):
    checks = UNCHECKED | {"fidelity": {"max_kl": 0.1}}

    release = yard.client.release(tiny(), name=name, quant="auto", engine="openvino", checks=checks)

    assert [each.outcome for each in release.candidates] == ["passed", *["untried"] * 3]
    assert (release.status, release.artifact.quant) == ("deployed", "mixed")
    assert "in q4_0" in release.artifact.method
    assert "in q5_0" in release.artifact.method
    assert "GPTQ" in yard.run("show", release.id).stdout


def test_auto_skips_what_cannot_fit(checkpoint, tmp_path):
    edit_json(
        checkpoint / "config.json", hidden_size=4096, intermediate_size=14336, num_hidden_layers=32
    )

    with running(tmp_path / "home", memory_gb=6) as yard:
        release = yard.client.release(checkpoint, quant="auto", calibration=ROUNDED, wait=False)

    reasons = {candidate.quant: candidate.reason for candidate in release.candidates}
    assert reasons["q4_0"] == ""
    assert "of memory" in reasons["q8_0"]


def test_a_k_quant_needs_its_tool_which_a_yes_installs_into_the_home(llama_cpp, tmp_path):
    folder = checkpoints.write(
        "llama", tmp_path / "wide", config={"hidden_size": 256, "intermediate_size": 256}
    )
    asked = [
        "release",
        folder,
        "--quant",
        "q6_k",
        "--set",
        "calibration.method=none",
        "--set",
        "checks.fidelity.enabled=false",
        *BRIEFLY,
        "--json",
    ]
    (tmp_path / "home" / "tools").mkdir(parents=True)
    (tmp_path / "home" / "tools" / ".cache").symlink_to(llama_cpp.parent / ".cache")

    with pytest.MonkeyPatch.context() as patch, running(tmp_path / "home") as yard:
        patch.setenv("PATH", os.defpath)
        refused, done = yard.run(*asked), yard.run(*asked, "--yes")

    assert (refused.returncode, refused.json["error"]["code"]) == (2, "tool_missing")
    assert (done.json["status"], done.json["artifact"]["quant"]) == ("deployed", "q6_k"), (
        done.stderr
    )
    assert (tmp_path / "home" / "tools" / "bin" / "llama-quantize").exists()


@pytest.mark.parametrize("keys", [{"stress": {"max_latency": 600}}, {"check_only": True}])
def test_latency_is_timed_before_promotion_if_something_depends_on_it(keys, yard, tiny, name):
    checks = UNCHECKED | {"stress": keys.get("stress", {})}

    release = yard.client.release(tiny(), name=name, checks=checks, check_only="check_only" in keys)

    stages = list(statuses(release))
    assert stages.index("stress") < stages.index("promote")
    assert release.checks["stress"].metrics["latency"] > 0


def test_a_typical_request_that_fails_stops_a_release_with_no_latency_limit(tiny, fake, tmp_path):
    fake.behave(die_after=20)  # The warm-up request is shorter.
    with running(tmp_path / "home", llama_server=fake.program) as yard:
        release = yard.client.release(tiny(), name="dies", checks=UNCHECKED | {"stress": {}})

    assert (release.status, release.error.code) == ("failed", "check_failed")
    assert (release.checks["stress"].verdict, statuses(release)["promote"]) == ("failed", "waiting")
