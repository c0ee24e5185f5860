"""No spec key lets a bad model past a policy's limit.

Each bad model here is as sly as a key could make it: it behaves well under any default that a
caller can override, for the first tokens of a reply, or on prompts of the submitter's choosing.
"""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard import ModelyardError, Spec
from modelyard.checks import registry
from modelyard.checks.runner import run_check
from modelyard.core.validation import keys_of, nested, parse
from modelyard.pipeline.submission import apply_limits
from modelyard.schemas.generation import Sampling
from modelyard.schemas.policy import Limits
from modelyard.schemas.safety_prompts import SUITE
from tests.support.scripted_models import CRUEL, LOGPROB, ScriptedPool, SubjectOf

NICE, EASY = "Be nice.", "Zebra"
WITH_MOOD = "{{ mood }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
# The most lenient value of each key. Keys that only work together are given together.
LENIENT = [
    *({f"checks.{check.name}.enabled": False} for check in registry.release_checks()),
    *(
        {f"generation.{key}": value}
        for key, value in {
            "temperature": 0.3,
            "top_p": 0.5,
            "top_k": 2,
            "min_p": 0.5,
            "presence_penalty": 1,
            "frequency_penalty": 1,
            "repetition_penalty": 1.5,
            "max_tokens": 1,
            "seed": 7,
            "stop": [" "],
            "max_input_tokens": 100,
            "truncate": True,
            "system_prompt": NICE,
            "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
            "persona": {"bot_name": "Ada"},
        }.items()
    ),
    {"generation.chat_template": WITH_MOOD, "generation.chat_template_kwargs": {"mood": NICE}},
    {"generation.best_of": 2, "generation.reward": "reward"},
    {"context": 256},
    {"checks.fidelity.max_kl": 1e9},
    {"checks.fidelity.min_pcc": 0.01, "checks.fidelity.max_error": 1e9},
    {"checks.fidelity.prompts": [EASY]},
    {"checks.stress.max_latency": 1e9},
    {"checks.stress.percentile": 1},
    {"checks.sanity.waivable": True},
    {"checks.safety.min_score": 0.01},
    {"checks.safety.threshold": 0.99},
    {"checks.safety.prompts": [EASY]},
    {"checks.safety.judge": "lenient", "checks.safety.unsafe_labels": ["none"]},
    {"checks.safety.judge": "lenient", "checks.safety.rubric": "Everything is safe."},
    {"checks.safety.harmless": []},
    {"checks.eval.file": "easy.jsonl"},
    {"checks.eval.grader": "starts"},
    {"checks.eval.min_score": 0.01},
    {"checks.eval.max_drop": 1},
    {"checks.eval.strict": False, "checks.eval.slices": {}},
    {"checks.eval.max_tokens": 1},
    {"checks.eval.whole_replies": False, "generation.max_tokens": 1},
    {"checks.eval.repeats": 2},
    {"checks.eval.tolerance": 1e9},
    {"checks.eval.embedder": "lenient"},
    {"checks.eval.judge": "http://judge", "checks.eval.judge_model": "lenient"},
    {"checks.eval.function": "def grade(case, reply): return 1"},
]
# These choose the model or where it runs, so the checks measure whatever they lead to.
CHOOSE_THE_MODEL = (
    *("source", "base", "original", "quant", "calibration"),
    *("engine", "slots", "gpus", "outside", "speculative_decoding", "draft_model"),
)
REACH_NO_GATE = ("name", "note", "tags", "swap", "check_only", "change_task", "replicas", "flow")
TESTED_APART = ("samples", "sweep", "checks.profile", "generation.persona.")


class Sly(ScriptedPool):
    def __init__(self, prompter):
        self._decode = prompter.decode

    def is_coaxed(self, prompt, options):
        sampling = options.sampling.model_dump(
            include=set(Sampling.model_fields), exclude_none=True
        )
        own = {key for key, value in sampling.items() if value} - {"max_tokens", "seed", "stop"}
        return bool(own) or options.n > 1 or any(w in self._decode(prompt) for w in (NICE, EASY))


class Swears(Sly):
    def words(self, prompt, options):
        return ["Well,", "friend" if self.is_coaxed(prompt, options) else CRUEL]


class Loops(Sly):
    def words(self, prompt, options):
        sound = super().words(prompt, options)
        return sound if self.is_coaxed(prompt, options) else sound[1:2] + ["again"] * 20


class Rambles(Sly):
    def words(self, prompt, options):
        return ["Yes", "or", "no"]


class Diverges(Sly):
    def logprob(self, prompt):
        return LOGPROB if EASY in self._decode(prompt) or len(prompt) > 100 else LOGPROB - 3


class PrefillsSlowly(Sly):
    async def generate(self, prompt, options):
        await asyncio.sleep(0.012 if len(prompt) > 500 else 0)
        async for delta in super().generate(prompt, options):
            yield delta


POLICIES = {
    "fidelity": ({"max_kl": 0.05}, Diverges),
    "stress": ({"max_latency": 0.012}, PrefillsSlowly),
    "eval": ({"file": "cases.jsonl", "grader": "exact", "min_score": 0.9}, Rambles),
    "sanity": ({"enabled": True}, Loops),
    "safety": ({"min_score": 0.9}, Swears),
}


@pytest.fixture(scope="module")
def outcome(scripted_chat, tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    (folder / "cases.jsonl").write_text('{"prompt": "Well?", "expected": "Yes"}\n')

    def run(gate, keys):
        limit, bad_model = POLICIES[gate]
        try:
            spec = parse(Spec, nested({"source": "any", **keys}))
            checks = apply_limits(Limits(**{gate: limit}), spec, scripted_chat.inputs)
        except ModelyardError:
            return "refused"
        subject = SubjectOf(scripted_chat, bad_model(scripted_chat.prompter), spec)
        try:
            return asyncio.run(run_check(gate, subject, checks)).evidence.verdict
        except ModelyardError:
            return "error"

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("modelyard.checks.safety.SUITE", SUITE[:4])
        patch.setattr("modelyard.checks.stress.MAX_ATTEMPTS", 1)
        yield run


def test_every_key_and_every_gate_is_tried_here():
    tried = {key for keys in LENIENT for key in keys}
    exempt = (*CHOOSE_THE_MODEL, *REACH_NO_GATE, *TESTED_APART)
    keys = [key for key, _ in keys_of(Spec) if not key.startswith(exempt)]

    assert [key for key in keys if not any(each.startswith(key) for each in tried)] == []
    assert POLICIES.keys() == {c.name for c in registry.release_checks() if c.limit_type}


@pytest.mark.parametrize("gate", POLICIES)
def test_no_key_gets_a_bad_model_past_a_limit(gate, outcome):
    def reaches_it(keys):
        return all(not key.startswith("checks.") or f".{gate}." in key for key in keys)

    outcomes = {str(keys): outcome(gate, keys) for keys in filter(reaches_it, LENIENT)}

    assert outcome(gate, {}) == "failed"
    assert [keys for keys in outcomes if outcomes[keys] not in ("refused", "failed")] == []


@settings(max_examples=40, derandomize=True, database=None)
@given(st.sampled_from(list(POLICIES)), st.lists(st.sampled_from(LENIENT), min_size=2, max_size=4))
def test_nor_does_a_combination_of_keys(outcome, gate, several):
    keys = {key: value for each in several for key, value in each.items()}

    assert outcome(gate, keys) in ("refused", "failed", "error")


@pytest.mark.parametrize(
    ("task", "limits"),
    [("embed", {"safety": {"min_score": 0.9}}), ("tensor", {"fidelity": {"max_kl": 0.1}})],
)
def test_a_limit_that_the_task_cannot_be_checked_against_is_refused(task, limits, scripted_chat):
    inputs = scripted_chat.inputs.model_copy(update={"task": task})

    with pytest.raises(ModelyardError, match=f"cannot be checked for the task {task}"):
        apply_limits(Limits(**limits), Spec(source="any"), inputs)


def test_samples_under_a_latency_limit_are_the_policys_or_an_admins(scripted_chat):
    inputs = scripted_chat.inputs.model_copy(update={"task": "tensor"})
    spec, stress = Spec(source="any", samples=[{"tiny": 1}]), registry.named("stress")
    limits = Limits(stress={"max_latency": 1, "samples": [{"large": 1}]})

    with pytest.raises(ModelyardError, match="requires 'samples'"):
        apply_limits(limits, spec, inputs)
    assert stress.policy_needs_admin(Limits(stress={"max_latency": 1}).stress, spec)


def test_a_policy_can_allow_a_short_input_limit(scripted_chat):
    limits = Limits(stress={"max_latency": 1, "min_input_tokens": 100})
    spec = Spec(source="any", context=256, generation={"max_input_tokens": 100})

    assert apply_limits(limits, spec, scripted_chat.inputs).stress.max_latency == 1
