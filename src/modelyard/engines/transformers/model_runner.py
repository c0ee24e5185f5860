"""Runs a model through transformers' own `generate`, which knows each architecture's cache."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import transformers

from modelyard.engines.sampler import Floats, log_probabilities
from modelyard.engines.transformers.loading import first_position

# Takes each row's logits, and returns each row's next token, or None to end the batch.
Step = Callable[[Floats], Sequence[int] | None]

_MAX_PADDING_DIVERGENCE = 5e-3  # As KL divergence, which leaves room for bfloat16's rounding.
_TEST_PROMPT, _TEST_STEPS = [11, 23, 37], 3
_EQUALLY_LONG_PROMPT, _LONG_PROMPT = [40, 41, 42], list(range(40, 80))


class _BatchEndedError(Exception):
    pass


class TransformersRunner:
    def __init__(self, model: Any, device: str) -> None:
        self._model, self._device = model.to(device), device
        # The checkpoint's own sampling defaults would change the logits before we see them.
        model.generation_config = transformers.GenerationConfig()
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._first_position = first_position(model)
        alone = self._test_logits([_TEST_PROMPT])
        self.vocab_size = alone.shape[-1]
        # Some recurrent models read the padding, and RWKV's decoding mixes up a batch's rows.
        self.can_pad = self._is_unchanged_beside(_LONG_PROMPT, alone)
        self.can_batch = self.can_pad or self._is_unchanged_beside(_EQUALLY_LONG_PROMPT, alone)

    def generate(self, prompts: Sequence[Sequence[int]], max_steps: int, step: Step) -> None:
        """Prefill the prompts as one left-padded batch, and call `step` for each new position."""

        def force_next_tokens(input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            if (chosen := step(logits.float().cpu().numpy())) is None:
                raise _BatchEndedError
            forced = torch.zeros_like(logits)
            forced[range(len(chosen)), list(chosen)] = 1
            return forced

        width = max(map(len, prompts))
        ids = [[0] * (width - len(prompt)) + list(prompt) for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        inputs = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}
        if self._first_position:
            inputs["position_ids"] = inputs["attention_mask"].cumsum(-1) - 1 + self._first_position
        with suppress(_BatchEndedError), torch.inference_mode():
            self._model.generate(
                **{name: values.to(self._device) for name, values in inputs.items()},
                logits_processor=[force_next_tokens],
                max_new_tokens=max_steps,
                do_sample=False,
            )

    def last_logits(self, ids: Sequence[int], count: int) -> Floats:
        """Return the logits at the last `count` positions."""
        options = {"logits_to_keep": count} if self._keeps_logits else {}
        with torch.inference_mode():
            input_ids = torch.tensor([ids], device=self._device)
            logits = self._model(input_ids=input_ids, use_cache=False, **options).logits
        return np.asarray(logits[0, -count:].float().cpu().numpy())

    def _is_unchanged_beside(self, other: list[int], alone: Floats) -> bool:
        """Return whether the test prompt gets the same logits in a batch with another prompt."""
        try:
            batched = self._test_logits([_TEST_PROMPT, other])
        except Exception:  # An architecture can reject a batch in any way.
            return False
        pairs = zip(map(log_probabilities, alone), map(log_probabilities, batched), strict=True)
        return all(np.nansum(np.exp(p) * (p - q)) < _MAX_PADDING_DIVERGENCE for p, q in pairs)

    def _test_logits(self, prompts: Sequence[Sequence[int]]) -> Floats:
        """Return the first row's logits for a few steps that continue with fixed tokens."""
        rows: list[Floats] = []

        def step(logits: Floats) -> list[int]:
            rows.append(logits[0].copy())
            return [5 + len(rows)] * len(prompts)

        self.generate(prompts, _TEST_STEPS, step)
        return np.stack(rows)
