"""What checks share outside a server: unused keys, eval files, hints and the graders' sandbox."""

import asyncio

import pytest

from modelyard import ModelyardError, Spec
from modelyard.checks.eval.sandbox import Sandbox
from modelyard.checks.fidelity import kl
from modelyard.checks.runner import run_check
from modelyard.core.progress import ignore_progress
from modelyard.core.settings import Settings
from modelyard.regression.check_url import check_url
from modelyard.schemas.scoring import ScoringResult
from tests.support.mock_server import mock_server, plain_chat
from tests.support.scripted_models import LOGPROB, ScriptedPool, SubjectOf
from tests.support.servers import UNCHECKED


async def check_mock(**checks):
    with mock_server(plain_chat) as (url, _):
        spec = Spec(source=f"{url}/v1", outside={"model": "m"}, checks=UNCHECKED | checks)
        return await check_url(Settings(), spec, None, lambda title: ignore_progress)


async def test_a_limit_that_the_model_cannot_be_judged_by_is_refused():
    with pytest.raises(ModelyardError, match=r"'fidelity\.min_pcc' does not apply"):
        await check_mock(fidelity={"min_pcc": 0.9})


async def test_an_eval_files_notice_is_given_once(tmp_path, caplog):
    (file := tmp_path / "cases.csv").write_text("question,expected,context\nWell?,Yes,A\n")

    await check_mock(eval={"file": str(file)})

    assert caplog.text.count("cases.csv") == 1


async def test_a_prompt_that_does_not_fit_is_reported_where_tokens_are_not_checked(scripted_chat):
    async def score(request, progress):
        logprobs = [[LOGPROB] * len(sample.reply) for sample in request.samples]
        return ScoringResult(logprobs=logprobs, chat_ids=[], text_ids=[], class_ids=[])

    endpoint, prompts = scripted_chat.endpoint(ScriptedPool()), ["Hi", "x " * 3000]

    measured = await kl.measure_kl(
        endpoint, score, 1, ignore_progress, check_tokens=None, prompts=prompts
    )

    assert measured.warnings == ["1 prompt did not fit the context."]


@pytest.mark.parametrize("waivable", [True, False])
async def test_sanity_suggests_an_eval_only_if_that_would_waive_it(waivable, scripted_chat):
    spec = Spec(source="any", checks={"sanity": {"waivable": waivable}})
    subject = SubjectOf(scripted_chat, ScriptedPool("empty replies"), spec)

    check, evidence, *_ = await run_check("sanity", subject, spec.checks)

    assert ("--eval" in evidence.hint) == waivable
    assert evidence.hint.endswith(check.loosening_hint)


async def test_a_grader_that_crashes_does_not_fail_the_calls_that_wait_behind_it():
    sandbox, crash = Sandbox(), "import os; os._exit(1)"
    calls = sandbox.call("python", 5, crash, {}, ""), sandbox.call("regex", 5, "a", "a")

    crashed, waiting = await asyncio.gather(*calls, return_exceptions=True)
    await sandbox.close()

    assert isinstance(crashed, ModelyardError)
    assert waiting == 1
