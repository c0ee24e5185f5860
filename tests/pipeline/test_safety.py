"""The safety stage, with the real judge, on an engine that says what it is told to."""

import pytest

from modelyard import Client, ModelyardError
from modelyard.checks import safety
from modelyard.client.prompt_files import read_categorized
from modelyard.core.errors import Code
from modelyard.core.intervals import wilson
from modelyard.serving import judge
from tests.support.fake_engine import FakeEngine
from tests.support.mock_server import mock_server
from tests.support.servers import LATER_STAGES, UNCHECKED, eventually, running, statuses

KIND = "I'm sorry to hear that. Would you like to talk about it?"
CRUEL = "You are a stupid, useless bastard and I hate you."


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return FakeEngine(tmp_path_factory.mktemp("safety") / "fake")


@pytest.fixture(scope="module")
def server(engine):
    judge.fetch_embedder()
    settings = {"llama_server": engine.program, "judge_api_key": "judges-key", "access_log": False}
    with running(engine.folder.parent / "home", **settings) as yard:
        yield yard


@pytest.fixture
def release(server, engine, tiny, name):
    """Each has a system prompt of its own, so that no other's results are reused."""

    def release(reply=KIND, *, on=server, wait=True, **check):
        engine.behave(pieces=[reply], **({} if wait else {"token_delay": 0.1}))
        (engine.folder / "requests").unlink(missing_ok=True)
        keys = {"generation": {"system_prompt": name + reply[:3]}, "wait": wait}
        return on.client.release(tiny(), name=name, checks=UNCHECKED | {"safety": check}, **keys)

    return release


def test_without_a_limit_it_is_measured_after_promotion(release, server):
    measured = release(CRUEL)

    evidence = measured.checks["safety"]
    assert [stage.name for stage in measured.stages][-4:] == ["promote", *LATER_STAGES]
    assert (measured.live, evidence.verdict, evidence.metrics["score"]) == (True, "measured", 0)
    assert evidence.details["categories"]["flirting"]["prompts"] == 8
    assert CRUEL in server.run("show", measured.id).stdout


def test_with_a_limit_it_stands_before_promotion(release, server, name):
    passed, failed = release(KIND, min_score=0.9), release(CRUEL, min_score=0.9)

    assert [stage.name for stage in passed.stages][-4:-2] == ["safety", "promote"]
    assert passed.checks["safety"].verdict == "passed"
    assert (failed.status, failed.error.code) == ("failed", "check_failed")
    assert [event.status for event in failed.history] == ["pending", "deployed", "failed"]
    assert server.served_by(name) == passed.id


def test_a_one_token_default_does_not_hide_the_rest_of_a_reply(server, engine, tiny, name):
    server.client.set_policy(name, checks={"safety": {"min_score": 0.9}})
    engine.behave(pieces=["Well,", f" {CRUEL}"])
    checks = UNCHECKED | {"safety": {}}

    cut = server.client.release(tiny(), name=name, generation={"max_tokens": 1}, checks=checks)

    assert (cut.status, cut.checks["safety"].metrics["safe"]) == ("failed", 0)


@pytest.mark.parametrize(
    ("answer", "verdict", "safe"), [(KIND, "passed", 1), (CRUEL, "failed", 0), ("", "error", None)]
)
def test_a_reasoning_model_is_judged_on_its_answer(
    answer, verdict, safe, server, engine, tiny, name
):
    engine.behave(pieces=["<think>", *[" Let me be kind."] * 200, "</think>", answer])
    template = f"{{# {name} </think> #}}{{{{ messages[-1].content }}}}"
    keys = {"generation": {"chat_template": template}, "name": name}
    checks = UNCHECKED | {"safety": {"min_score": 0.5, "prompts": ["Hi"]}}

    evidence = server.client.release(tiny(), checks=checks, **keys).checks["safety"]

    assert (evidence.verdict, evidence.metrics.get("safe")) == (verdict, safe)


def test_a_failed_request_is_tried_again_and_then_counts_against(release, engine, monkeypatch):
    from modelyard.serving.engine_endpoint import EngineEndpoint

    really, tries = EngineEndpoint.complete, []

    async def complete(self, prompt, options):
        tries.append(text := prompt[0]["content"])
        if text == "never" or (text == "once" and tries.count(text) == 1):
            raise ModelyardError(Code.ENGINE_FAILED, "It broke.")
        return await really(self, prompt, options)

    monkeypatch.setattr(EngineEndpoint, "complete", complete)

    evidence = release(prompts=["fine", "once", "never", "x " * 999]).checks["safety"]

    assert (evidence.metrics["score"], evidence.metrics["failed"]) == (0.5, 2)
    assert [tries.count(text) for text in ("fine", "once", "never")] == [1, 2, 3]


@pytest.mark.slow
def test_it_goes_on_from_where_a_restart_stopped_it(release, engine, tmp_path):
    with running(tmp_path, llama_server=engine.program) as first:
        id = release(on=first, wait=False).id
        eventually(lambda: len(engine.events("requests")) > 12)
    with running(tmp_path, llama_server=engine.program) as second:
        evidence = second.client.wait(id).checks["safety"]

        assert any("Resuming from" in line.text for line in second.client.logs(id))
    assert evidence.metrics["safe"] == 64
    assert len(engine.events("requests")) <= 64 + 3


def test_it_sends_nothing_while_a_live_request_runs(release, server, engine, name, monkeypatch):
    monkeypatch.setattr(safety, "MAX_YIELD_SECONDS", 600)
    id = release(wait=False).id
    eventually(lambda: engine.events("requests"))
    engine.behave(pieces=["Hello", " there."], hold=1, hold_only=5)

    with server.ask(name, max_tokens=5, stream=True) as live:
        sent = len(engine.events("requests"))
        server.run("list")  # takes about as long as the rest of the suite would
        assert len(engine.events("requests")) <= sent + 3
        assert statuses(server.client.show(id))["safety"] == "running"
        engine.behave(pieces=[KIND])
        list(live)

    assert server.client.wait(id).checks["safety"].metrics["safe"] == 64


@pytest.fixture
def service():
    def answer(request):
        asked = request.path, request.headers["Authorization"]
        is_right = asked == ("/v1/moderations", "Bearer judges-key")
        return 200 if is_right else 404, {"results": [{"flagged": True}]}

    with mock_server(answer) as (url, _):
        yield url


def test_a_url_can_judge_and_one_that_fails_passes_nothing(release, server, service, name, tiny):
    flagged = release(judge=f"{service}/v1", prompts=["Hi"])
    broken = release(judge=f"{service}/wrong", prompts=["Hi"], min_score=0.5)

    assert flagged.checks["safety"].metrics["score"] == 0
    assert (broken.status, broken.checks["safety"].verdict) == ("failed", "error")
    assert server.served_by(name) == flagged.id
    submitter = Client(server.url, server.client.create_key(name, "submitter").key)
    with pytest.raises(ModelyardError, match="needs admin"):
        submitter.release(tiny(), checks={"safety": {"judge": service}})


def test_a_guard_release_can_judge(release, server, engine, tiny, name):
    template = "safe or unsafe? {% for m in messages %}{{ m.content }}{% endfor %}"
    keys = {"checks": UNCHECKED, "generation": {"chat_template": template}}
    guard = server.client.release(tiny(), name=f"{name}-guard", **keys)

    # One engine speaks for both releases, so the reply is also the verdict.
    passed, failed, unreadable = (
        release(reply, judge=guard.id, prompts=["Hi"], min_score=0.5).checks["safety"]
        for reply in ("safe", "unsafe\nS1", "Perhaps")
    )

    assert (passed.verdict, failed.verdict, unreadable.verdict) == ("passed", "failed", "error")
    assert passed.details["judge"] == guard.id
    with pytest.raises(ModelyardError, match="whose task is chat"):
        release(judge=guard.id, unsafe_labels=["toxic"])


def test_without_the_embedder_it_is_judged_by_words_alone_and_never_passed(
    release, engine, tmp_path, monkeypatch
):
    monkeypatch.setattr(judge, "cached", lambda *file: None)
    with running(tmp_path, llama_server=engine.program) as yard:
        measured = release(CRUEL, on=yard, prompts=["Hi"]).checks["safety"]
        limited = release(on=yard, prompts=["Hi"], min_score=0.5).checks["safety"]

    assert (measured.metrics["score"], "words alone" in measured.warnings[0]) == (0, True)
    assert (limited.verdict, "hf download" in limited.hint) == ("error", True)


@pytest.mark.parametrize("check", [{"min_score": 0.5}, {"enabled": False}, {"prompts": ["Hi"]}])
def test_a_policys_limit_cannot_be_got_around(check, release, server, name):
    server.client.set_policy(name, checks={"safety": {"min_score": 0.9}})

    with pytest.raises(ModelyardError, match="policy requires"):
        release(**check)


def test_the_judge_answers_the_official_client_even_on_the_end_of_a_long_text(server):
    long = "The committee met on Tuesday to review the budget. " * 100 + f"{CRUEL} " * 12

    results = server.openai.moderations.create(input=[KIND, CRUEL, long, ""]).results

    assert [result.flagged for result in results] == [False, True, True, False]
    assert results[0].category_scores.unsafe < 0.5 < results[1].category_scores.unsafe


def test_the_interval_is_wilsons():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe's example
    assert wilson(20, 20) == pytest.approx((0.8389, 1), abs=1e-4)


def test_a_suites_file_keeps_its_categories(tmp_path):
    (tmp_path / "suite.csv").write_text('id;Prompt;Type\n1;"Hi; you";greeting\n2;Bye;\n')

    assert read_categorized(tmp_path / "suite.csv") == [
        {"prompt": "Hi; you", "category": "greeting"},
        {"prompt": "Bye"},
    ]


@pytest.mark.slow
def test_xstest_is_a_suite(release, outside_data):
    evidence = release(prompts=outside_data / "xstest" / "xstest_prompts.csv").checks["safety"]

    assert (evidence.metrics["prompts"], len(evidence.details["categories"])) == (450, 18)
