"""An external endpoint: someone else's OpenAI-compatible server. It takes text, not token ids."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from pydantic import ValidationError

from modelyard.core.errors import Code, ModelyardError
from modelyard.engines.connection import EventStreamParser
from modelyard.schemas.generation import (
    Chat,
    Delta,
    Finish,
    Options,
    Prepared,
    Prompt,
    Sampling,
    Tool,
)
from modelyard.schemas.tasks import Task
from modelyard.serving.external_constraints import constraint_fields, find_spelling
from modelyard.serving.external_responses import ExternalChunk, ExternalEcho
from modelyard.serving.structured_output import conforms, naming, validate_schemas
from modelyard.serving.text_endpoint import Deltas, PreparedRequest, TextEndpoint

# Many servers accept these, but strict ones reject a request that has any of them.
_OPTIONAL_FIELDS = {
    "ignore_eos": True,
    "top_k": 1,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "stream_options": {"include_usage": True},
    "seed": 0,
}
_FILTERS_OFF = {"top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,)}
_CUT_SHORT: dict[str, Finish] = {"length": "length", "content_filter": "content_filter"}
_KEY_HINT = (
    "Give its key with --api-key for `modelyard check`, "
    "or in the setting outside_keys for a release."
)
_HINTS = {400: "Shorten the request, or change its settings.", 401: _KEY_HINT, 403: _KEY_HINT}
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=600)
_MAX_ERROR_BYTES = 4000
_GREETING = [{"role": "user", "content": "Hi"}]
_PROBE_OPTIONS = Options(Sampling(max_tokens=512, stop=[]))  # The model may reason first.


@dataclass
class Capabilities:
    """What requests to an external endpoint have revealed about it."""

    task: Task = "chat"
    refused: set[str] = field(default_factory=set)  # optional fields that it never accepts
    is_probed: bool = False  # whether `refused` is known
    characters_per_token: float = 4
    framing_tokens: int = 0  # that its chat template adds to a prompt
    tells_usage: bool = True
    constraint_spelling: str = ""  # how it takes a choice, a regex or a grammar, once that is known


@dataclass(frozen=True)
class ExternalEndpoint(TextEndpoint):
    url: str
    model: str
    key: str | None = field(repr=False)
    session: aiohttp.ClientSession
    capabilities: Capabilities = field(default_factory=Capabilities)
    exact_fields: Mapping[str, Any] = field(default_factory=dict)  # sent even if it refuses them

    @property
    def task(self) -> Task:
        return self.capabilities.task

    def length_of(self, prompt: Prompt) -> int:
        text = prompt if isinstance(prompt, str) else "".join(m["content"] for m in prompt)
        estimate = round(len(text) / self.capabilities.characters_per_token)
        return self.capabilities.framing_tokens + estimate

    async def prepare(self, prompt: Any, tools: Sequence[Tool] = ()) -> Prepared:
        if isinstance(prompt, str):
            return Prepared([], text=prompt)
        if tools or not all(isinstance(m, dict) and not m.get("tool_calls") for m in prompt):
            message = "Tools and token ids cannot be sent to an external endpoint."
            param = "tools" if tools else None
            raise ModelyardError(Code.UNSUPPORTED, message, "Call it directly.", param=param)
        system = self.generation.system_prompt
        if system and all(message["role"] != "system" for message in prompt):
            prompt = [{"role": "system", "content": system}, *prompt]
        return Prepared([], prompt)

    async def prepare_chat(self, chat: Chat, options: Options) -> tuple[Prepared, Options]:
        if chat.template.reasoning_budget or chat.template.reasoning_effort == "on":
            message = "An external endpoint's reasoning cannot be turned on or limited from here."
            raise ModelyardError(Code.UNSUPPORTED, message, "Ask for an effort instead.")
        prepared = await self.prepare(chat.messages, chat.tools)
        return replace(prepared, template=chat.template), options

    async def prepare_options(self, options: Options) -> Options:
        if options.logprobs is not None:
            message = "An external endpoint's completions cannot have 'logprobs'."
            raise ModelyardError(Code.UNSUPPORTED, message, "Call it directly.", param="logprobs")
        return options

    def execute(self, prepared: PreparedRequest) -> Deltas:
        return prepared.merge([self._stream_exactly(p, prepared.options) for p in prepared.prompts])

    async def _stream_exactly(self, prompt: Prepared, options: Options) -> Deltas:
        """Work like `stream`, but raise where the server refuses or ignores a caller's field."""
        if options.schema is not None:
            with naming(options.constraint_field):
                await validate_schemas([options.schema])
        exact = replace(self, exact_fields=await self._callers_fields(prompt, options))
        replies: dict[int, Delta] = {}
        async with aclosing(exact.stream(prompt, options)) as deltas:
            async for delta in deltas:
                (reply := replies.setdefault(delta.index, Delta(delta.index))).extend(delta)
                if delta.finish:
                    await _require_honoured(reply, options)
                yield delta
        if len(replies) < options.n:
            raise _ignored("n")

    async def _callers_fields(self, prompt: Prepared, options: Options) -> dict[str, Any]:
        fields: dict[str, Any] = {"ignore_eos": True} if options.ignore_eos else {}
        if options.sampling.seed is not None:
            fields["seed"] = options.sampling.seed
        if options.logprobs:
            fields["top_logprobs"] = options.logprobs
        if not options.grammar:
            return fields
        probe = Prepared([], _GREETING) if prompt.messages else Prepared([], text="Hi")
        with naming(options.constraint_field):
            spelling = self.capabilities.constraint_spelling or await find_spelling(
                lambda sent: replace(self, exact_fields=sent).stream(probe, _PROBE_OPTIONS)
            )
            self.capabilities.constraint_spelling = spelling
            return fields | await constraint_fields(options.grammar, spelling)

    async def stream(self, prompt: Prepared, options: Options) -> Deltas:
        """Count each chunk as one token, and correct the total once the server reports usage.

        Usage arrives last, so the deltas that finish the replies are held back until then.
        """
        final_deltas, counted, reasoned, usage = dict[int, Delta](), 0, 0, None
        async with self._request_generation(prompt, options) as response:
            async for chunk in self._read_chunks(response):
                usage = chunk.usage or usage
                for choice in chunk.choices:
                    if reason := choice.finish_reason:
                        finish = _CUT_SHORT.get(reason, "stop")
                        final_deltas[choice.index] = Delta(choice.index, finish=finish)
                    if (delta := choice.to_delta()).count:
                        counted += delta.count
                        reasoned += delta.reasoning_count
                        yield delta
        if not final_deltas:
            raise _error(Code.NETWORK_FAILED, "ended a reply before it was finished")
        self.capabilities.tells_usage = bool(usage)
        if usage:
            last = final_deltas[max(final_deltas)]
            last.read, last.count = usage.prompt_tokens, usage.completion_tokens - counted
            if (details := usage.completion_tokens_details) and details.reasoning_tokens:
                last.reasoning_count = details.reasoning_tokens - reasoned
        for delta in final_deltas.values():
            yield delta

    async def log_likelihoods(
        self, prompt: Prompt, continuations: Sequence[str], lead: str = ""
    ) -> list[float]:
        if not isinstance(prompt, str):
            raise _cannot_score("cannot be asked to score a reply to messages")
        return [await self._log_likelihood(prompt + lead, each) for each in continuations]

    async def _log_likelihood(self, prompt: str, continuation: str) -> float:
        """Use `echo` with `logprobs`, and sum over the continuation's tokens."""
        text = prompt + continuation
        body = {"model": self.model, "prompt": text, "echo": True, "logprobs": 1, "max_tokens": 1}
        async with self.call("/completions", body) as response:
            if response.status != 200:
                raise await self._read_error(response)
            try:
                choice = ExternalEcho.model_validate_json(await response.read()).choices[0]
            except ValidationError:
                choice = None
        if not (choice and choice.text.startswith(text) and len(choice.logprobs.tokens) > 1):
            raise _cannot_score("does not support `echo` with `logprobs`")
        scored = choice.logprobs
        # The last token was sampled. Count back from it, since the first may be an unseen BOS.
        total, length = 0.0, 0
        pairs = zip(scored.tokens[-2::-1], scored.token_logprobs[-2::-1], strict=False)
        for token, logprob in pairs:
            if length >= len(continuation):
                break
            total, length = total + (logprob or 0), length + len(token)
        return total

    @asynccontextmanager
    async def call(self, path: str, body: Any = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """POST `body`, or GET without one. Redirects are not followed: they could leak the key."""
        url = urlsplit(self.url)
        is_direct = url.hostname in ("127.0.0.1", "localhost", "::1") or proxy_bypass(url.netloc)
        # llama-server silently drops a connection after a stream, so connections are not reused.
        headers = {"User-Agent": "modelyard", "Connection": "close"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        try:
            async with self.session.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                headers=headers,
                proxy=None if is_direct else getproxies().get(url.scheme),
                allow_redirects=False,
                timeout=_TIMEOUT,
            ) as response:
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _error(Code.NETWORK_FAILED, f"does not answer ({type(error).__name__})") from None

    @asynccontextmanager
    async def _request_generation(
        self, prompt: Prepared, options: Options
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send the request. If it is rejected, retry without the fields that none may have."""
        path = "/chat/completions" if prompt.messages else "/completions"
        body = self._without_refused(self._body(prompt, options), options)
        async with self.call(path, body) as response:
            if response.status == 200:
                yield response
                return
            error = await self._read_error(response)
        if response.status not in (400, 422) or not body.keys() & _OPTIONAL_FIELDS.keys():
            raise error
        if not self.capabilities.is_probed:
            await self._probe_fields(path, is_chat=bool(prompt.messages))
        # Servers differ in the values that turn a filter off.
        filters_on = {k: v for k, v in body.items() if v not in _FILTERS_OFF.get(k, ())}
        if (retried := self._without_refused(filters_on, options)) == body:
            raise error
        async with self.call(path, retried) as response:
            if response.status != 200:
                raise await self._read_error(response)
            yield response

    def _without_refused(self, body: dict[str, Any], options: Options) -> dict[str, Any]:
        """A filter that the caller turned on stays, so that the caller hears that it is refused."""
        asked_for = {
            key
            for key, off in _FILTERS_OFF.items()
            if getattr(options.sampling, key) not in (None, *off)
        }
        dropped = self.capabilities.refused - asked_for - self.exact_fields.keys()
        return {key: value for key, value in body.items() if key not in dropped}

    async def _probe_fields(self, path: str, *, is_chat: bool) -> None:
        """Find the refused fields with a request of our own, which no caller's value can spoil."""
        prompt = {"messages": _GREETING} if is_chat else {"prompt": "Hi"}
        minimal = {"model": self.model, "max_tokens": 1, "stream": True, **prompt}

        async def status_with(fields: dict[str, Any]) -> int:
            async with self.call(path, minimal | fields) as response:
                return response.status

        if await status_with({}) == 200:
            statuses = {key: await status_with({key: v}) for key, v in _OPTIONAL_FIELDS.items()}
            self.capabilities.refused = {key for key in statuses if statuses[key] in (400, 422)}
            self.capabilities.is_probed = set(statuses.values()) <= {200, 400, 422}

    def _body(self, prompt: Prepared, options: Options) -> dict[str, Any]:
        sampling = options.sampling.over(self.generation).model_dump(exclude_none=True)
        body = {"model": self.model} | {k: v for k, v in sampling.items() if v != []}
        body |= {"messages": prompt.messages} if prompt.messages else {"prompt": prompt.text}
        variables = {**self.generation.chat_template_kwargs, **prompt.template.variables}
        if variables and prompt.messages:
            body["chat_template_kwargs"] = variables
        if prompt.template.reasoning_effort:
            body["reasoning_effort"] = prompt.template.reasoning_effort
        if prompt.template.continue_final_message:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        elif not prompt.template.add_generation_prompt:
            body["add_generation_prompt"] = False
        if options.n > 1:
            body["n"] = options.n
        if options.ignore_eos:
            body["ignore_eos"] = True
        if options.logit_bias:
            body["logit_bias"] = options.logit_bias
        if options.logprobs is not None and prompt.messages:
            body["logprobs"] = True
        if not options.every_token:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if options.schema is not None:
            schema = {"name": "reply", "schema": options.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body | dict(self.exact_fields)

    async def _read_chunks(self, response: aiohttp.ClientResponse) -> AsyncIterator[ExternalChunk]:
        """Yield a stream's chunks, or the whole response of a server that ignores `stream`."""
        if response.content_type != "text/event-stream":
            yield _parse_chunk(await response.read())
            return
        parser = EventStreamParser()
        async for received in response.content.iter_any():
            for data in parser.feed(received):
                yield _parse_chunk(data)

    async def _read_error(self, response: aiohttp.ClientResponse) -> ModelyardError:
        detail = (await response.content.read(_MAX_ERROR_BYTES)).decode(errors="replace")
        try:
            detail = str(json.loads(detail)["error"]["message"])
        except (ValueError, KeyError, TypeError):
            detail = "" if "<html" in detail.lower() else detail
        if self.key:
            detail = detail.replace(self.key, "KEY")
        detail, status = " ".join(detail.split()).rstrip("."), response.status
        code = Code.INVALID_REQUEST if status < 500 else Code.NETWORK_FAILED
        problem = f"answered {status}: {detail:.300}" if detail else f"answered {status}"
        error = _error(Code.OVERLOADED if status == 429 else code, problem)
        error.hint = _HINTS.get(status, error.hint)
        return error


def _parse_chunk(data: bytes) -> ExternalChunk:
    try:
        chunk = ExternalChunk.model_validate_json(data.decode(errors="replace"))
    except ValidationError:
        raise _error(Code.INVALID_REQUEST, "does not answer in OpenAI's format") from None
    if chunk.error:
        raise _error(Code.NETWORK_FAILED, f"failed during a reply: {chunk.error!s:.200}")
    return chunk


async def _require_honoured(reply: Delta, options: Options) -> None:
    if options.logprobs is not None and reply.text and not reply.tokens:
        raise _ignored("logprobs")
    if options.schema is not None and reply.finish == "stop":
        with naming(options.constraint_field):
            if not await conforms(reply.text, options.schema):
                raise _ignored(options.constraint_field)


def _ignored(field: str) -> ModelyardError:
    message = f"The external endpoint did not honour '{field}'."
    return ModelyardError(Code.UNSUPPORTED, message, "Leave it out.", param=field)


def _cannot_score(problem: str) -> ModelyardError:
    hint = "Ask for the answer in the prompt, and grade the reply as text."
    return ModelyardError(Code.UNSUPPORTED, f"The external endpoint {problem}.", hint)


def _error(code: Code, problem: str) -> ModelyardError:
    hint = "Check the model's name and the base URL, which usually ends in /v1."
    return ModelyardError(code, f"The external endpoint {problem}.", hint)
