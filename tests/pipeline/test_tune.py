"""The race, on the real engines. Their times are set, so that each test knows who should win."""

import pytest

from modelyard import ModelyardError
from modelyard.core.settings import Settings
from modelyard.engines.llamacpp import LlamaCpp
from modelyard.engines.openvino import OpenVino, support
from modelyard.pipeline.stages import tune
from tests.support import checkpoints
from tests.support.servers import UNCHECKED, engines_of, eventually, running, statuses


@pytest.fixture
def timed(monkeypatch):
    """The launches that were timed, each with its workload."""
    seconds, log = {"openvino": 2, "openvino8-bit-cache": 1, "llamacpp": 3}, []
    really = tune.best_time

    async def best_time(endpoint, workload, give_up):
        log.append((endpoint.launch, workload))
        assert await really(endpoint, workload, None) > 0
        return seconds[endpoint.launch.engine + endpoint.launch.tuning]

    monkeypatch.setattr(tune, "best_time", best_time)
    monkeypatch.setattr(support, "tunings", lambda: ["", "8-bit-cache"])
    return log


@pytest.fixture
def fresh(tmp_path):
    with running(tmp_path / "home") as yard:
        yield yard


def outcomes(release):
    return [(entrant.name, entrant.outcome) for entrant in release.race.entrants]


@pytest.mark.slow
def test_the_fastest_wins_and_the_race_is_run_once(timed, fresh, tiny):
    keys = {"engine": "auto", "generation": {"max_input_tokens": 100}}

    first = fresh.client.release(tiny(), name="a", **keys)
    second = fresh.client.release(tiny(), name="b", **keys)

    assert (first.status, first.engine, first.tuning) == ("deployed", "openvino", "8-bit-cache")
    assert [entrant.seconds for entrant in first.race.entrants] == [1, 2, 3]
    assert [workload.input_tokens for _, workload in timed] == [100] * 3
    assert (second.race, statuses(second)["tune"]) == (first.race, "skipped")
    assert eventually(lambda: len(engines_of(fresh.home)) == 1)
    report = " ".join(fresh.run("show", "a").stdout.split())
    assert "openvino with 8-bit-cache 1 s chosen openvino 2 s finished llamacpp 3 s" in report


def test_a_candidate_is_stopped_once_it_has_lost_and_the_winner_is_not_restarted(
    fresh, fake, tiny, tmp_path, monkeypatch
):
    starts, command = tmp_path / "starts", 'echo >> "$0"; exec "$@"'
    replace_command(monkeypatch, lambda argv: ["sh", "-c", command, str(starts), *argv])
    fake.behave(hold=20)  # This llama.cpp never finishes the workload.
    stalling = LlamaCpp(Settings(llama_server=fake.program)).command
    monkeypatch.setattr(LlamaCpp, "command", lambda self, *arguments: stalling(*arguments))

    release = fresh.client.release(tiny(), name="a", engine="auto", checks=UNCHECKED)

    assert outcomes(release) == [("openvino", "finished"), ("llamacpp", "outrun")]
    assert (release.live, starts.read_text()) == (True, "\n")


def replace_command(monkeypatch, change):
    really = OpenVino.command

    def command(self, launch, folder):
        plain = really(self, launch, folder)
        return plain.model_copy(update={"argv": change(plain.argv)})

    monkeypatch.setattr(OpenVino, "command", command)


@pytest.mark.slow
def test_a_faster_engine_that_computes_wrongly_loses(timed, fresh, tiny, monkeypatch):
    no_rope = """
from modelyard.engines.openvino import __main__, rope
at = rope.RotaryEmbedding.cos_sin
rope.RotaryEmbedding.cos_sin = lambda self, positions: at(self, [0] * len(positions))
__main__.main()
"""
    replace_command(monkeypatch, lambda argv: [argv[0], "-c", no_rope, *argv[4:]])

    release = fresh.client.release(tiny(), name="a", engine="auto")

    assert (release.status, release.engine) == ("deployed", "llamacpp")
    assert [outcome for _, outcome in outcomes(release)] == ["failed", "failed", "finished"]
    assert "over the limit" in release.race.entrants[0].reason
    assert release.checks["fidelity"].verdict == "passed"


def test_an_engine_that_will_not_start_loses_and_unverified_tunings_do_not_race(
    timed, fresh, tiny, monkeypatch
):
    dies = "print('ValueError: no luck', *range(50), sep='\\n'); raise RuntimeError('See above')"
    replace_command(monkeypatch, lambda argv: [argv[0], "-uc", dies])

    release = fresh.client.release(tiny(), name="a", engine="auto", checks=UNCHECKED)

    assert outcomes(release) == [("llamacpp", "finished"), ("openvino", "failed")]
    assert "no luck" in release.race.entrants[1].reason


def test_one_engine_needs_no_race_and_the_wrong_one_is_refused(yard, name, tmp_path):
    source = checkpoints.write("gpt2", tmp_path / "gpt2")

    alone = yard.client.release(source, name=name, engine="auto", checks=UNCHECKED)
    with pytest.raises(ModelyardError) as forced:
        yard.client.release(source, name=name, engine="openvino", checks=UNCHECKED)

    assert (alone.engine, alone.race) == ("llamacpp", None)
    assert alone.stages[3].detail == "The openvino engine does not run gpt2 models."
    assert (forced.value.code, forced.value.hint) == (
        "unsupported",
        "Use --engine auto or llamacpp.",
    )
