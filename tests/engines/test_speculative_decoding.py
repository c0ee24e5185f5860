"""Speculative decoding gives the tokens and log probabilities that plain decoding gives."""

import random
from contextlib import suppress

import numpy as np
import pytest

from modelyard.engines.decoding.output_processor import OutputProcessor
from modelyard.engines.decoding.requests import RequestState
from modelyard.engines.openvino.engine_core import EngineCore
from modelyard.engines.openvino.model_runner import ModelRunner
from modelyard.engines.openvino.reader import Reader
from modelyard.engines.openvino.speculation.draft_model import DraftModel
from modelyard.engines.openvino.speculation.speculator import Speculator
from modelyard.engines.vocabulary import Vocabulary
from modelyard.schemas.generation import Delta, Options, Sampling
from tests.support.packaged import Packaged

NUM_BLOCKS = 8
PROMPT = [1, *range(300, 325)]
SCHEMA = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 40}


class Oracle:
    """A speculator that knows the replies, and spoils some of its guesses."""

    def __init__(self, sequences, accuracy=0.8):
        self.sequences, self.accuracy, self.rng = sequences, accuracy, random.Random(0)
        self.accepted = self.rejected = 0

    def draft(self, sequence, max_length):
        so_far = sequence.token_ids
        known = next((ids for ids in self.sequences if ids[: len(so_far)] == so_far), [])
        ahead = [*known[len(so_far) :], *[5] * 15][: min(max_length, self.rng.randint(0, 15))]
        return [id if self.rng.random() < self.accuracy else 7 for id in ahead]

    def record(self, width, seconds, sampled):
        self.accepted += len(sampled) - 1
        self.rejected += width - len(sampled)

    def record_other(self, width):
        pass


class FinishedError(Exception):
    pass


class Engine:
    """The engine's loop, run on this thread until its requests have finished."""

    def __init__(self, runner, vocabulary, speculator=None):
        self.vocabulary, self.core = (
            vocabulary,
            EngineCore(runner, NUM_BLOCKS, speculator, self.add),
        )

    def generate(self, options, prompts=(PROMPT,), **state):
        grammar = self.vocabulary.compile_grammar(options) if options.schema else None
        self.replies = {}
        for prompt in prompts:
            choices = range(options.n)
            processors = [
                OutputProcessor(index, prompt, options, self.vocabulary, grammar)
                for index in choices
            ]
            request = RequestState(prompt, processors, True, **state)
            self.replies[request] = [Delta(index) for index in choices]
            self.core.input_queue.put(request)
        with suppress(FinishedError):
            self.core.run()
        return [reply for replies in self.replies.values() for reply in replies]

    def add(self, outputs):
        for request, deltas in outputs.items():
            for delta in deltas:
                assert not self.replies[request][delta.index].finish
                self.replies[request][delta.index].extend(delta)
        if all(reply.finish for replies in self.replies.values() for reply in replies):
            raise FinishedError


@pytest.fixture(scope="module")
def packaged(tiny, tmp_path_factory):
    return Packaged(tiny(), tmp_path_factory.mktemp("speculation"))


@pytest.fixture(scope="module")
def parts(packaged):
    runner = ModelRunner(packaged.file, "", NUM_BLOCKS, 1)
    return runner, Vocabulary(packaged.folder, runner.vocab_size)


def request(*, n=1, logit_bias=None, schema=None, ignore_eos=True, **sampling):
    sampling = Sampling(**{"max_tokens": 90, "seed": 3} | sampling)
    return Options(sampling, n, 3, logit_bias or {}, ignore_eos, schema=schema)


def ids(reply):
    return [token.id for token in reply.tokens]


def logprobs(reply):
    return [each.logprob for token in reply.tokens for each in (token, *token.alternatives)]


def assert_same(replies, expected, tolerance=0.01):
    for reply, plain in zip(replies, expected, strict=True):
        assert ids(reply) == ids(plain)
        assert (reply.text, reply.finish) == (plain.text, plain.finish)
        assert logprobs(reply) == pytest.approx(logprobs(plain), abs=tolerance)


@pytest.mark.parametrize(
    "keys",
    [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
        {"repetition_penalty": 1.5, "presence_penalty": 0.5},
        {"frequency_penalty": 1, "logit_bias": {310: 6, 311: 6}},
        {"schema": SCHEMA},
    ],
    ids=lambda keys: "-".join(keys),
)
def test_a_seeded_reply_is_the_same_whatever_is_guessed(keys, parts):
    expected = Engine(*parts).generate(request(**keys))
    oracle = Oracle([PROMPT + ids(reply) for reply in expected])

    assert_same(Engine(*parts, oracle).generate(request(**keys)), expected)
    assert min(oracle.accepted, oracle.rejected) > 20


def test_choices_end_at_their_end_tokens_even_inside_an_accepted_draft(parts):
    options = request(n=3, ignore_eos=False, temperature=2, logit_bias={parts[1].end_tokens[0]: 9})
    expected = Engine(*parts).generate(options)
    oracle = Oracle([PROMPT + ids(reply) for reply in expected], accuracy=1)

    assert_same(Engine(*parts, oracle).generate(options), expected)
    assert [reply.finish for reply in expected] == ["stop"] * 3
    assert oracle.accepted


def test_no_rejected_guess_reaches_the_prefix_cache(parts):
    (first,) = Engine(*parts).generate(request())
    next_turn = [[*PROMPT, *ids(first), 400]]
    expected = Engine(*parts).generate(request(), next_turn)
    engine = Engine(*parts, Oracle([PROMPT + ids(first)], accuracy=0.6))
    engine.generate(request())

    assert_same(engine.generate(request(), next_turn), expected)


def test_preempted_sequences_give_the_same_replies(parts):
    """Each reply needs the whole KV cache by its end, so it finishes alone, while others wait."""
    prompts, options = [[*PROMPT, id] for id in (400, 401, 402)], request(max_tokens=229)
    expected = [Engine(*parts).generate(options, [prompt])[0] for prompt in prompts]
    oracle = Oracle([prompt + ids(reply) for prompt, reply in zip(prompts, expected, strict=True)])

    assert_same(Engine(*parts, oracle).generate(options, prompts), expected)
    assert oracle.accepted > 100


def test_rejected_guesses_leave_an_8_bit_kv_cache_accurate(packaged, parts):
    runner, options = ModelRunner(packaged.file, "8-bit-cache", NUM_BLOCKS, 1), request()
    exact = Reader(packaged.file, 256, 1)

    def mean_error(speculator):
        (reply,) = Engine(runner, parts[1], speculator).generate(options)
        rows = [row - np.logaddexp.reduce(row) for row in exact.read(PROMPT, ids(reply))]
        pairs = zip(rows, reply.tokens, strict=True)
        return np.mean([abs(row[token.id] - token.logprob) for row, token in pairs])

    assert mean_error(Oracle([], accuracy=0)) < 2 * mean_error(None)


@pytest.mark.parametrize(
    ("n", "prompts", "state"),
    [(2, [PROMPT], {}), (1, [PROMPT, PROMPT], {}), (1, [PROMPT], {"speculative": False})],
    ids=["two-choices", "two-requests", "a-timed-request"],
)
def test_nothing_is_guessed_when_the_replica_is_busy_or_the_request_opts_out(
    n, prompts, state, parts
):
    oracle = Oracle([])

    Engine(*parts, oracle).generate(request(n=n, max_tokens=20), prompts, **state)

    assert oracle.accepted + oracle.rejected == 0


def test_a_draft_model_guesses_what_it_would_decode_greedily(packaged, parts):
    (reply,) = Engine(*parts).generate(request(temperature=0, max_tokens=9, ignore_eos=False))
    model = DraftModel(Reader(packaged.file, 256, 1), parts[0].vocab_size)
    next(model.guesses([*PROMPT, 7, 7]))  # This leaves tokens in its cache that must be dropped.

    assert model.num_missing([*PROMPT, 8, 8, 8]) == 3
    guesses = model.guesses(PROMPT)
    assert [next(guesses).token_id for _ in reply.tokens] == ids(reply)


def test_a_draft_model_takes_tokens_that_only_the_served_model_has(packaged, parts):
    size = parts[0].vocab_size
    model = DraftModel(Reader(packaged.file, 256, 1), size + 64)

    assert next(model.guesses([1, size + 5])).token_id < size


def test_the_real_speculator_changes_no_reply(packaged, parts):
    speculator = Speculator(DraftModel(Reader(packaged.file, 256, 1), parts[0].vocab_size))
    options = request(temperature=0.5, max_tokens=230)

    assert_same(Engine(*parts, speculator).generate(options), Engine(*parts).generate(options))
