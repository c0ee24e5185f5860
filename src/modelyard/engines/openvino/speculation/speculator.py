"""Choosing each step's draft: the one that is expected to give the most tokens for its cost."""

import time
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from modelyard.engines.openvino.scheduler import MAX_PREFILL_TOKENS_PER_STEP, Sequence
from modelyard.engines.openvino.speculation.budget import DraftBudget
from modelyard.engines.openvino.speculation.costs import WIDTHS, StepCosts, typical_cost
from modelyard.engines.openvino.speculation.draft_model import DraftModel
from modelyard.engines.openvino.speculation.guesses import AcceptanceRates, Guess
from modelyard.engines.openvino.speculation.prompt_lookup import PromptLookup

_MIN_SPEEDUP = 1.05
_TYPICAL_ACCEPTANCE = 0.75  # Of a draft model's guesses.
_GOOD_SPEEDUP = 1.4  # If prompt lookup promises this, the draft model is not run.
# The costs are forgotten after so many steps, or a width that once seemed slow is never retried.
_COSTS_LIFETIME = 10_000


class _Plan(NamedTuple):
    speedup: float  # The expected tokens for the cost of a plain step.
    width: int


@dataclass
class _Reply:
    """What is known of the sequence that is being decoded alone."""

    sequence: Sequence
    lookup: PromptLookup = field(default_factory=PromptLookup)
    lookup_rates: AcceptanceRates = field(default_factory=AcceptanceRates)
    model_rates: AcceptanceRates = field(default_factory=AcceptanceRates)
    lookup_guesses: list[Guess] = field(default_factory=list)  # For the step in progress.
    model_guesses: list[Guess] = field(default_factory=list)
    model_acceptance: float = _TYPICAL_ACCEPTANCE  # A moving average, whatever the confidence.
    # A step's time grows with the context, so each reply times its own plain steps.
    plain_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    reshaped_seconds: float = 0  # The last step's, if it was a plain one after a wider one.

    def observe(self, sampled: list[int]) -> None:
        self.lookup_rates.update(self.lookup_guesses, sampled)
        self.model_rates.update(self.model_guesses, sampled)
        for guess, actual in zip(self.model_guesses, sampled, strict=False):
            self.model_acceptance += ((guess.token_id == actual) - self.model_acceptance) / 20
        if not self.model_guesses:  # It drifts back, so that a draft model is tried again.
            self.model_acceptance += (_TYPICAL_ACCEPTANCE - self.model_acceptance) / 100


class Speculator:
    """The engine calls `draft` before a step that decodes one sequence alone, and `record` after.

    After any other step it calls `record_other`.
    """

    def __init__(self, draft_model: DraftModel | None = None) -> None:
        self._draft_model, self._reply = draft_model, _Reply(Sequence([]))
        self._costs, self._budget = StepCosts(), DraftBudget()
        self._num_steps = self._previous_width = 0

    def draft(self, sequence: Sequence, max_length: int) -> list[int]:
        """Return up to `max_length` tokens to compute after the sequence's last one."""
        if sequence is not self._reply.sequence:
            self._reply = _Reply(sequence)
            self._budget.start_reply()
        reply, max_length = self._reply, min(max_length, WIDTHS[-1] - 1)
        reply.lookup_guesses = reply.lookup.guess(sequence.token_ids, max_length)
        reply.model_guesses = []
        if not reply.plain_seconds:
            return []
        guesses = reply.lookup_guesses
        plan = self._best_plan([reply.lookup_rates.of(guess.confidence) for guess in guesses])
        if self._draft_model and plan.speedup < _GOOD_SPEEDUP:
            model_plan = self._run_draft_model(self._draft_model, max_length)
            if model_plan.speedup > plan.speedup:
                plan, guesses = model_plan, reply.model_guesses
        return [guess.token_id for guess in guesses[: plan.width - 1]]

    def record(self, width: int, seconds: float, sampled: list[int]) -> None:
        """Learn from the step that followed `draft`."""
        reply, previous_width = self._reply, self._previous_width
        reply.observe(sampled)
        self._budget.add_step(self._costs.of(width, previous_width), len(sampled))
        if width > 1:
            self._costs.add(width, previous_width, seconds / min(reply.plain_seconds))
        elif previous_width == 1:
            reply.plain_seconds.append(seconds)
            if reply.reshaped_seconds:
                self._costs.reshape.add(max(reply.reshaped_seconds / seconds - 1, 0))
        reply.reshaped_seconds = seconds if width == 1 < previous_width else 0
        self._previous_width, self._num_steps = width, self._num_steps + 1
        if self._num_steps % _COSTS_LIFETIME == 0:
            self._costs.forget()

    def record_other(self, width: int) -> None:
        self._previous_width = width
        self._budget.add_other_step(typical_cost(width))

    def _best_plan(self, rates: list[float], guess_cost: float = 0, num_paid: int = 0) -> _Plan:
        """Choose a width, given the chance of each guess if those before it are right.

        The first `num_paid` guesses have been made already, and each further one has a cost.
        """
        expected_tokens = list(accumulate(accumulate(rates, mul, initial=1.0)))
        best = _Plan(_MIN_SPEEDUP, 1)
        for width in WIDTHS[1:]:
            if width <= len(expected_tokens):
                cost = self._costs.to_choose(width, self._previous_width)
                cost += guess_cost * max(width - 1 - num_paid, 0)
                best = max(best, _Plan(expected_tokens[width - 1] / cost, width))
        return best

    def _run_draft_model(self, model: DraftModel, max_length: int) -> _Plan:
        """Make guesses for as long as another is expected to pay, and return the plan for them."""
        reply, step_cost, rates = self._reply, self._costs.draft_step, list[float]()
        token_ids, missing = reply.sequence.token_ids, model.num_missing(reply.sequence.token_ids)
        if not self._budget.allows(step_cost.value * typical_cost(missing)):
            return self._best_plan([])
        if missing > MAX_PREFILL_TOKENS_PER_STEP:  # One chunk at a time, so that no stream stalls.
            model.prefill(token_ids[: len(token_ids) - missing + MAX_PREFILL_TOKENS_PER_STEP])
            cost = step_cost.value * typical_cost(MAX_PREFILL_TOKENS_PER_STEP)
            self._budget.spend(cost, has_caught_up=False)
            return self._best_plan([])
        guesses = model.guesses(token_ids)
        while len(rates) < max_length:
            hoped = rates + [reply.model_acceptance] * (max_length - len(rates))
            if self._best_plan(hoped, step_cost.value, len(rates)).width - 1 <= len(rates):
                break
            started = time.perf_counter()
            reply.model_guesses.append(guess := next(guesses))
            if missing <= 2:
                step_cost.add((time.perf_counter() - started) / min(reply.plain_seconds))
            self._budget.spend(step_cost.value * typical_cost(missing), has_caught_up=True)
            rates.append(reply.model_rates.of(guess.confidence))
            missing = 1
        return self._best_plan(rates)
