"""How much time a draft model may take, in plain steps.

Prompt lookup is free until its guesses are checked, but a draft model must first prefill the
prompt and make its guesses. So it spends only what speculation has saved, plus a small share of
every step. That bounds what it costs a workload that it cannot speed up.
"""

_ALLOWANCE = 0.015  # The share of every step.
_INITIAL_SAVINGS, _MAX_INHERITED_SAVINGS = 6.0, 32.0
_STAKE = 3.0  # What one reply may lose, apart from the prefill.
# A reply that has gone on for long is likely to repay a long prefill.
_PREFILL_COST_PER_TOKEN = 0.2


class DraftBudget:
    def __init__(self) -> None:
        self._savings = _INITIAL_SAVINGS
        self.start_reply()

    def start_reply(self) -> None:
        self._savings = min(self._savings, _MAX_INHERITED_SAVINGS)
        self._reply_savings, self._num_sampled, self._is_prefilled = _STAKE, 0, False

    def add_step(self, cost: float, num_sampled: int) -> None:
        """Record a step of the current reply."""
        saved = (1 + _ALLOWANCE) * num_sampled - cost
        self._savings, self._reply_savings = self._savings + saved, self._reply_savings + saved
        self._num_sampled += num_sampled

    def add_other_step(self, cost: float) -> None:
        self._savings += _ALLOWANCE * cost

    def allows(self, cost: float) -> bool:
        """Return whether the draft model may catch up with the reply at this cost."""
        prefill_limit = _STAKE + _PREFILL_COST_PER_TOKEN * self._num_sampled
        limit = self._reply_savings if self._is_prefilled else prefill_limit
        return cost <= min(limit, self._savings)

    def spend(self, cost: float, *, has_caught_up: bool) -> None:
        self._savings -= cost
        if self._is_prefilled:
            self._reply_savings -= cost
        self._is_prefilled |= has_caught_up
