"""When the OpenVINO engine speculates, on simulated machines whose steps have known costs."""

import random

import pytest

from modelyard.engines.openvino.scheduler import Sequence
from modelyard.engines.openvino.speculation.guesses import Guess
from modelyard.engines.openvino.speculation.prompt_lookup import PromptLookup
from modelyard.engines.openvino.speculation.speculator import Speculator

# The cost of a step by its width, and of a change of width.
SMALL_MODEL = {1: 1, 2: 1.25, 3: 1.4, 4: 1.55, 8: 3.2, 12: 3.9, 16: 4.7}, 0.45
LARGE_MODEL = {1: 1, 2: 1.25, 3: 1.5, 4: 1.8, 8: 5.3, 12: 7.3, 16: 9}, 0.05
NO_GAIN = {width: width for width in range(1, 17)}, 0.5
PREFILL_COST, DRAFT_STEP_COST = 0.22, 0.1


class Simulation:
    """A machine with a clock, and a draft model that is right with a given probability."""

    def __init__(self, machine, monkeypatch, draft_accuracy=None):
        (self.costs, self.reshape), self.accuracy = machine, draft_accuracy
        self.speculator = Speculator(None if draft_accuracy is None else self)
        self.now, self.rng, self.widths, self.cached = 0, random.Random(0), [], []
        monkeypatch.setattr("modelyard.engines.openvino.speculation.speculator.time", self)

    def perf_counter(self):
        return self.now

    def num_missing(self, token_ids):
        return len(token_ids) - sum(
            a == b for a, b in zip(self.cached, token_ids[:-1], strict=False)
        )

    def prefill(self, token_ids):
        self.now += DRAFT_STEP_COST * (1 + PREFILL_COST * (self.num_missing(token_ids) - 1))
        self.cached = list(token_ids)

    def guesses(self, token_ids):
        for end in range(len(token_ids), len(self.text)):
            self.prefill(self.text[:end])
            yield Guess(self.text[end] if self.rng.random() < self.accuracy else -1, 0.8)

    def speedup(self, requests):
        """Return how many times as fast as plain decoding the (prompt, reply) pairs are served."""
        started, plain = self.now, 0
        for prompt, reply in requests:
            self.serve(prompt, reply)
            plain += PREFILL_COST * len(prompt) + self.reshape + len(reply) - 1
        return plain / (self.now - started)

    def serve(self, prompt, reply):
        self.text, sequence = prompt + reply, Sequence([*prompt, reply[0]])
        self.now += PREFILL_COST * len(prompt)
        self.widths.append(len(prompt))
        self.speculator.record_other(len(prompt))
        while ahead := self.text[len(sequence.token_ids) :]:
            draft = self.speculator.draft(sequence, len(ahead) - 1)
            right = next((i for i, id in enumerate(draft) if id != ahead[i]), len(draft))
            width = 1 + len(draft)
            cost = self.costs[width] + self.reshape * (width != self.widths[-1])
            sequence.token_ids += ahead[: right + 1]
            self.speculator.record(width, cost, ahead[: right + 1])
            self.now += cost
            self.widths.append(width)


def text(length, seed, vocabulary=50_000):
    return random.Random(seed).choices(range(vocabulary), k=length)


def copies(count):
    return [(text(200, seed), text(200, seed)) for seed in range(count)]


def unrelated(count, prompt_length, reply_length):
    return [(text(prompt_length, n), text(reply_length, 1000 + n)) for n in range(count)]


@pytest.mark.parametrize(
    ("token_ids", "expected"),
    [
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 4, 4, 4, 0, 2, 3, 9, 1, 2, 3], [4, 4, 4]),  # The longest match wins.
        ([2, 3, 4, 0, 2, 3, 5, 1, 2, 3], [5, 1, 2]),  # Of equal matches, the latest wins.
        ([9, 1, 2, 1, 2], [1, 2, 1]),
        ([55_296, 200_000, 7, 55_296, 200_000], [7, 55_296, 200_000]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_prompt_lookup_guesses_what_followed_the_last_tokens_before(token_ids, expected):
    assert [guess.token_id for guess in PromptLookup().guess(token_ids, 3)] == expected


@pytest.mark.parametrize(("machine", "width"), [(SMALL_MODEL, 16), (LARGE_MODEL, 4), (NO_GAIN, 1)])
def test_a_copy_is_decoded_at_the_width_that_suits_the_machine(machine, width, monkeypatch):
    simulation = Simulation(machine, monkeypatch)

    simulation.speedup(copies(4))

    assert simulation.widths[-10:-3] == [width] * 7


@pytest.mark.parametrize("machine", [SMALL_MODEL, LARGE_MODEL, NO_GAIN])
@pytest.mark.parametrize("vocabulary", [2, 4, 12])
def test_matches_that_seldom_go_on_cost_under_3_percent(machine, vocabulary, monkeypatch):
    requests = [(text(100, n, vocabulary), text(200, 1000 + n, vocabulary)) for n in range(16)]

    assert Simulation(machine, monkeypatch).speedup(requests) > 0.97


@pytest.mark.parametrize("prompt_length", [30, 600])
def test_a_good_draft_model_speeds_up_long_replies(prompt_length, monkeypatch):
    simulation = Simulation(LARGE_MODEL, monkeypatch, draft_accuracy=0.9)

    assert simulation.speedup(unrelated(4, prompt_length, 500)) > 1.15


@pytest.mark.parametrize(
    ("accuracy", "prompt_length", "reply_length"),
    [(0, 30, 200), (0.3, 30, 200), (0, 30, 20), (0.9, 1000, 8)],
)
def test_a_draft_model_that_cannot_pay_costs_under_3_percent(
    accuracy, prompt_length, reply_length, monkeypatch
):
    simulation = Simulation(LARGE_MODEL, monkeypatch, accuracy)

    assert (
        simulation.speedup(unrelated(3000 // reply_length // 3, prompt_length, reply_length)) > 0.97
    )
