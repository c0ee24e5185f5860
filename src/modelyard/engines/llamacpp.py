"""llama.cpp's server: the one built into xllamacpp, or the user's own `llama-server`."""

import re
import subprocess
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from modelyard.core.errors import Code, ModelyardError
from modelyard.engines.base import Engine, as_arguments, python_probe
from modelyard.engines.connection import ReplicaConnection, engine_failed
from modelyard.engines.llamacpp_devices import offload
from modelyard.engines.llamacpp_probe import llama_server_probe
from modelyard.engines.llamacpp_schemas import enforce_schema, explain_grammar_errors
from modelyard.engines.penalties import effective_logit_bias
from modelyard.engines.planning import LaunchRequest
from modelyard.schemas.generation import Delta, Finish, Options, Sampling, Token, collect_replies
from modelyard.schemas.launch import Command, Launch, ResourceOverrides

# llamacpp_server.py sets the same options. The gateway renders chat templates itself, and
# llama.cpp's prompt cache in RAM could take 8 GB that the memory plan does not count.
_FIXED_FLAGS = (
    "--no-webui --offline --fit off --cache-ram 0 --swa-full --no-jinja --chat-template chatml"
)
# For prefix caching, each slot of a hybrid keeps this many copies of its recurrent state in RAM.
_STATE_CHECKPOINTS = 4  # The default is 32.
# An empty output parser. With the default one, some builds fail a reply that is not valid UTF-8.
_NO_PARSER = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'
_WHOLE_VOCABULARY = 1_000_000  # llama.cpp lowers this to the model's own size.


class LlamaCpp(Engine):
    """llama.cpp has no tunings: flash attention is automatic, and a shared KV cache is unsafe."""

    name, formats = "llamacpp", ("gguf",)
    grammar_syntax = "gbnf"

    def version(self) -> str:
        if not self.settings.llama_server:
            return f"xllamacpp {metadata.version('xllamacpp')}"

        def read() -> str:
            program = Path(self._argv()[0])
            return _read_version(program, program.stat().st_mtime_ns)

        return self.environment.program_version(self.settings.llama_server, read)

    def probe_command(self) -> list[str] | None:
        if self.settings.llama_server:
            return llama_server_probe(Path(self.settings.llama_server).expanduser())
        return python_probe("xllamacpp", "print(xllamacpp.get_system_info())")

    def is_pinned(self) -> bool:
        return bool(self.settings.llama_server)

    def plan(self, request: LaunchRequest) -> Launch:
        return super().plan(request.with_state_copies(1 + _STATE_CHECKPOINTS))

    def place(self, planned: Launch, overrides: ResourceOverrides) -> Launch:
        if overrides.gpus == 0:
            return planned
        return offload(planned, self._argv(), overrides.gpus, self.environment)

    def command(self, launch: Launch, folder: Path) -> Command:
        argv = self._argv() + (_FIXED_FLAGS.split() if self.settings.llama_server else [])
        # Each slot has its own context, because every request fails when a shared KV cache fills.
        flags = {
            "--model": folder / launch.weights,
            "--host": "{host}",
            "--port": "{port}",
            "--ctx-size": launch.context * launch.slots,
            "--parallel": launch.slots,
            "--ctx-checkpoints": _STATE_CHECKPOINTS,
            "--threads": self.environment.cores,
            "--n-gpu-layers": 999 if launch.device else 0,
        }
        return Command(argv=argv + as_arguments(flags), env={"LLAMA_API_KEY": "{key}"})

    def connect(
        self, launch: Launch, connection: ReplicaConnection, folder: Path
    ) -> "LlamaCppReplica":
        # llama.cpp closes a connection after a stream without saying so, so none can be reused.
        return LlamaCppReplica(connection.once_each(), launch.context)

    def _argv(self) -> list[str]:
        if not (name := self.settings.llama_server):
            return [self.environment.python, "-P", "-m", "modelyard.engines.llamacpp_server"]
        if not (program := self.environment.find_program(name)):
            raise ModelyardError(
                Code.INVALID_SETTINGS,
                f"The setting llama_server is {name}, but no such program was found.",
                "Give the path of llama-server, or unset it to use the built-in one.",
            )
        return [program]


@cache
def _read_version(program: Path, modified: int) -> str:
    result = subprocess.run(
        [program, "--version"], capture_output=True, text=True, errors="replace", timeout=60
    )
    match = re.search(r"^version:(.*)", result.stdout + result.stderr, re.MULTILINE)
    return f"llama-server {match[1].strip() if match else f'modified {modified}'}"


class LlamaCppReplica:
    def __init__(self, connection: ReplicaConnection, context: int) -> None:
        self._connection, self._context = connection, context

    async def is_up(self) -> bool:
        return await self._connection.is_up()

    async def tokenize(self, text: str) -> list[int] | None:
        reply = await self._connection.call("/tokenize", {"content": text, "add_special": False})
        return list(reply["tokens"])

    def generate(self, prompt: list[int], options: Options) -> AsyncGenerator[Delta, None]:
        deltas = self._generate(prompt, options)
        if options.grammar:
            return explain_grammar_errors(deltas)
        return deltas if options.schema is None else enforce_schema(options.schema, deltas)

    async def score(
        self, ids: list[int], first: int, top: int
    ) -> AsyncGenerator[list[Token], None]:
        """Score by forced decoding, since llama.cpp reports logprobs only for what it samples.

        Each token takes one request. The slot has the prefix cached, so each is one decode step.
        """
        for index in range(first, len(ids)):
            prefix, id = ids[:index], ids[index]
            token = await self._force(prefix, id, top)
            if token.logprob is None:  # Part of a character gets none, except as an alternative.
                (stand_in, *_) = await self.tokenize("a") or [0]
                ranked = (await self._force(prefix, stand_in, _WHOLE_VOCABULARY)).alternatives
                found = next((each for each in ranked if each.id == id), token)
                token = replace(found, alternatives=ranked[:top])
            yield [token]

    async def _force(self, prompt: list[int], id: int, top: int) -> Token:
        sampling = Sampling(max_tokens=1, temperature=0)
        options = Options(sampling, logprobs=top, logit_bias={id: 1e6}, every_token=True)
        (reply,) = await collect_replies(self._generate(prompt, options))
        if [token.id for token in reply.tokens] != [id]:
            message = f"The token id {id} is outside the vocabulary."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Use this model's token ids.")
        return reply.tokens[0]

    async def _generate(self, prompt: list[int], options: Options) -> AsyncGenerator[Delta, None]:
        body = self._body(prompt, options)
        if options.every_token:
            # Streams omit tokens that end mid-character, so make a non-streaming request.
            answer = await self._connection.call("/completion", body | {"return_tokens": True})
            for reply in answer if isinstance(answer, list) else [answer]:
                tokens = align_logprobs(reply["tokens"], _parse_logprobs(reply, options))
                yield Delta(
                    reply["index"], reply["content"], tokens, len(tokens), _finish_reason(reply)
                )
            return
        # Closing a stream aborts generation at once. Closing a non-streaming request may not.
        counts = dict.fromkeys(range(options.n), 0)
        events = self._connection.events("/completion", body | {"stream": True})
        async with aclosing(events):
            async for event in events:
                index, count = event["index"], event["tokens_predicted"]
                new, counts[index] = count - counts[index], count
                if event["stop"]:
                    del counts[index]
                    yield Delta(index, count=new, finish=_finish_reason(event))
                else:
                    tokens = _parse_logprobs(event, options) or [
                        Token(id) for id in event["tokens"]
                    ]
                    yield Delta(index, event["content"], tokens, new)
        if counts:
            raise engine_failed("ended a reply before it was finished")

    def _body(self, prompt: list[int], options: Options) -> dict[str, Any]:
        """Set every sampling parameter, because llama.cpp's defaults differ from OpenAI's."""
        sampling = options.sampling
        fields = ["index", "stop", "stop_type", "tokens_predicted"]
        if options.every_token:
            fields += ["content", "tokens", "completion_probabilities"]
        return {
            "prompt": prompt,
            "n_predict": sampling.max_tokens,
            "n_cmpl": options.n,
            "n_probs": 0 if options.logprobs is None else max(options.logprobs, 1),
            "samplers": ["penalties", "top_k", "temperature", "top_p", "min_p"],
            "temperature": 1 if sampling.temperature is None else sampling.temperature,
            "top_k": max(sampling.top_k or 0, 0),
            "top_p": 1 if sampling.top_p is None else sampling.top_p,
            "min_p": sampling.min_p or 0,
            "presence_penalty": sampling.presence_penalty or 0,
            "frequency_penalty": sampling.frequency_penalty or 0,
            "repeat_penalty": sampling.repetition_penalty or 1,
            "repeat_last_n": self._context,
            "seed": -1 if sampling.seed is None else sampling.seed % (2**31 - 1),
            "logit_bias": list(effective_logit_bias(options, prompt).items()),
            "ignore_eos": options.ignore_eos,
            # The gateway applies stop strings to streams, but cannot end any other request early.
            "stop": options.stops if options.every_token else [],
            "chat_parser": _NO_PARSER,
            **({} if options.schema is None else {"json_schema": options.schema}),
            **({"grammar": options.grammar.source} if options.grammar else {}),
            "response_fields": fields,
        }


def align_logprobs(ids: list[int], scored: list[Token]) -> list[Token]:
    """Attach logprobs to `ids` from `scored`, a subsequence, wherever the match is unambiguous."""

    def locate(positions: Iterable[int], tokens: Iterable[Token]) -> list[int | None]:
        remaining = iter(positions)
        return [next((i for i in remaining if ids[i] == token.id), None) for token in tokens]

    earliest = locate(range(len(ids)), scored)
    latest = locate(reversed(range(len(ids))), reversed(scored))[::-1]
    certain = {a: token for a, b, token in zip(earliest, latest, scored, strict=True) if a == b}
    return [certain.get(i, Token(id)) for i, id in enumerate(ids)]


def _parse_logprobs(event: dict[str, Any], options: Options) -> list[Token]:
    def token(entry: dict[str, Any]) -> Token:
        others = entry.get("top_logprobs", [])[: options.logprobs]
        return Token(
            entry["id"], entry["logprob"], bytes(entry["bytes"]), tuple(map(token, others))
        )

    return [token(entry) for entry in event.get("completion_probabilities", ())]


def _finish_reason(event: dict[str, Any]) -> Finish:
    return "length" if event["stop_type"] == "limit" else "stop"
