"""The client of a vLLM replica. It takes only token ids and logprobs, and detokenizes here."""

import codecs
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from modelyard.client.folders import read_json
from modelyard.core.errors import Code, ModelyardError
from modelyard.engines.connection import ReplicaConnection, engine_failed
from modelyard.engines.vocabulary import Vocabulary
from modelyard.schemas.generation import Delta, Finish, Options, Sampling, Token
from modelyard.schemas.layout import CONFIG

_MIN_LOGIT_BIAS = -100  # vLLM accepts nothing lower.
MAX_LOGIT_BIASES = 1024  # With more, vLLM's GPU runner raises in mid-step, and the engine dies.


@lru_cache(maxsize=16)
def vocabulary_in(folder: Path) -> Vocabulary:
    config = read_json(folder / CONFIG)
    return Vocabulary(folder, (config.get("text_config") or config).get("vocab_size", 0))


class VllmReplica:
    def __init__(self, connection: ReplicaConnection, vocabulary: Vocabulary) -> None:
        self._connection, self._vocabulary = connection, vocabulary

    async def is_up(self) -> bool:
        return await self._connection.is_up()

    async def tokenize(self, text: str) -> None:
        return None

    async def generate(self, prompt: list[int], options: Options) -> AsyncGenerator[Delta, None]:
        copies = 1
        if _is_greedy(options.sampling):
            # vLLM refuses several greedy replies. Its filters keep every token that ties for the
            # top, which is common in bf16, so only a temperature of 0 is greedy there.
            sampling = options.sampling.model_copy(update={"temperature": 0, "top_p": None})
            copies, options = options.n, replace(options, n=1, sampling=sampling)
        async with aclosing(self._stream(prompt, options)) as deltas:
            async for delta in deltas:
                for index in range(delta.index, delta.index + copies):
                    yield Delta(index, delta.text, list(delta.tokens), delta.count, delta.finish)

    async def score(
        self, ids: list[int], first: int, top: int
    ) -> AsyncGenerator[list[Token], None]:
        body = {"model": "model", "prompt": ids, "max_tokens": 1, "prompt_logprobs": top}
        (choice,) = (await self._connection.call("/v1/completions", body))["choices"]
        piece = self._vocabulary.piece

        def token(id: int, entries: dict[str, Any]) -> Token:
            scored = [Token(int(key), e["logprob"], piece(int(key))) for key, e in entries.items()]
            best = sorted(scored, key=lambda each: -(each.logprob or 0))[:top]
            return Token(id, entries[str(id)]["logprob"], piece(id), tuple(best))

        yield list(map(token, ids[first:], choice["prompt_logprobs"][first:]))

    async def _stream(self, prompt: list[int], options: Options) -> AsyncGenerator[Delta, None]:
        decoder = codecs.getincrementaldecoder("utf-8")
        unfinished = {index: decoder(errors="replace") for index in range(options.n)}
        eos_ids, piece = self._vocabulary.end_tokens, self._vocabulary.piece
        events = self._connection.events("/v1/completions", self._request_body(prompt, options))
        async with aclosing(events):
            async for event in events:
                for choice in event["choices"]:
                    index, tokens = choice["index"], self._parse_tokens(choice, options)
                    for token in tokens:  # Several arrive at once when we read slowly.
                        finish = _finish_reason(choice) if token is tokens[-1] else None
                        is_eos = token.id in eos_ids
                        text = "" if is_eos else unfinished[index].decode(piece(token.id))
                        yield Delta(index, text, [token], 1, finish)
                    if choice["finish_reason"]:
                        del unfinished[index]
                        if not tokens:
                            yield Delta(index, finish=_finish_reason(choice))
        if unfinished:
            raise engine_failed("ended the stream before the reply was finished")

    def _request_body(self, prompt: list[int], options: Options) -> dict[str, Any]:
        sampling, eos_ids = options.sampling, self._vocabulary.end_tokens
        banned = eos_ids if options.ignore_eos else []
        bias = {**options.logit_bias, **dict.fromkeys(banned, _MIN_LOGIT_BIAS)}
        if len(bias) > MAX_LOGIT_BIASES:
            limit = MAX_LOGIT_BIASES - (len(bias) - len(options.logit_bias))
            raise ModelyardError(
                Code.INVALID_REQUEST,
                f"logit_bias has {len(options.logit_bias):,} entries, "
                f"and vLLM takes at most {limit:,} in this request.",
                "Send fewer entries.",
            )
        return {
            "model": "model",
            "prompt": prompt,
            "stream": True,
            "n": options.n,
            "max_tokens": sampling.max_tokens,
            "temperature": 1 if sampling.temperature is None else sampling.temperature,
            "top_k": max(sampling.top_k or 0, 0),
            "top_p": sampling.top_p or 1,
            "min_p": sampling.min_p or 0,
            "presence_penalty": sampling.presence_penalty or 0,
            "frequency_penalty": sampling.frequency_penalty or 0,
            "repetition_penalty": sampling.repetition_penalty or 1,
            "seed": None if sampling.seed is None else sampling.seed % 2**62,
            "logit_bias": {str(id): value for id, value in bias.items()} or None,
            "ignore_eos": options.ignore_eos,
            "stop_token_ids": [] if options.ignore_eos else eos_ids,
            "logprobs": options.logprobs,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "structured_outputs": _structured_outputs(options),
        }

    def _parse_tokens(self, choice: dict[str, Any], options: Options) -> list[Token]:
        ids, piece = choice.get("token_ids") or [], self._vocabulary.piece
        if options.logprobs is None or not ids:
            return [Token(id) for id in ids]

        def top_tokens(top: dict[str, float] | None) -> tuple[Token, ...]:
            """Return only the top tokens, since vLLM adds the sampled one whatever its rank."""
            scores = {int(key.removeprefix("token_id:")): p for key, p in (top or {}).items()}
            best = sorted(scores, key=lambda id: -scores[id])[: options.logprobs]
            return tuple(Token(id, scores[id], piece(id)) for id in best)

        logprobs = choice["logprobs"]
        rows = zip(ids, logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
        return [Token(id, logprob, piece(id), top_tokens(top)) for id, logprob, top in rows]


def _is_greedy(sampling: Sampling) -> bool:
    return 0 in (sampling.temperature, sampling.top_p) or 1 in (sampling.top_k, sampling.min_p)


def _structured_outputs(options: Options) -> dict[str, Any] | None:
    if options.grammar:
        return {"grammar": options.grammar.source}
    return None if options.schema is None else {"json": options.schema}


def _finish_reason(choice: dict[str, Any]) -> Finish | None:
    if (reason := choice["finish_reason"]) in (None, "length", "stop"):
        return reason  # type: ignore[no-any-return]
    raise engine_failed(f"aborted a reply ({reason})")
