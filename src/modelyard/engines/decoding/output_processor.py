"""Sampling, stop conditions, incremental detokenization and logprobs for one sequence."""

import codecs
import math
from collections.abc import Sequence

from modelyard.engines.connection import engine_failed
from modelyard.engines.sampler import Floats, Sampler, log_probabilities, top_token_ids
from modelyard.engines.vocabulary import Grammar, Vocabulary
from modelyard.schemas.generation import Delta, Finish, Options, Token


class OutputProcessor:
    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        options: Options,
        vocabulary: Vocabulary,
        grammar: Grammar | None,
    ) -> None:
        self._index, self._options, self._vocabulary = index, options, vocabulary
        self._grammar = grammar.copy() if grammar else None
        self.tokens_left = options.sampling.max_tokens or 1
        banned = vocabulary.end_tokens if options.ignore_eos else ()
        self._sampler = Sampler(options, index, prompt, banned)
        # This holds text back while a multi-byte character is incomplete.
        self._detokenizer = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def next_delta(self, logits: Floats) -> Delta:
        """Sample and detokenize the next token."""
        id = self._sampler.sample(logits, self._grammar.token_mask() if self._grammar else None)
        if self._grammar:
            self._grammar.accept_token(id)
        self.tokens_left -= 1
        is_eos = id in self._vocabulary.end_tokens
        finish: Finish | None = "stop" if is_eos else None if self.tokens_left else "length"
        text = "" if is_eos else self._detokenizer.decode(self._vocabulary.piece(id))
        return Delta(self._index, text, [self._with_logprobs(id, logits)], 1, finish)

    def _with_logprobs(self, id: int, logits: Floats) -> Token:
        """Attach any requested logprobs. They are raw: before bias, penalties and filters."""
        if self._options.logprobs is None:
            return Token(id)
        return score_token(id, logits, self._options.logprobs, self._vocabulary)


def score_token(id: int, logits: Floats, top: int, vocabulary: Vocabulary) -> Token:
    """Return the token with its logprob, and the `top` likeliest tokens as its alternatives."""
    logprobs, piece = log_probabilities(logits), vocabulary.piece
    best = (
        Token(each, float(logprobs[each]), piece(each)) for each in top_token_ids(logprobs, top)
    )
    return Token(id, float(logprobs[id]), piece(id), tuple(best))


def require_finite(logits: Floats) -> None:
    if not math.isfinite(logits.max()):
        raise engine_failed("produced NaN or infinite logits")
