"""The inference client that flows receive, `modelyard.Models`."""

from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp

from modelyard.client.inference import as_list
from modelyard.core.errors import Code, ModelyardError, OverloadedError


class Models:
    """A flow's client for the releases that it declares, valid for one request.

    A full queue raises `OverloadedError`, and every other failure raises `ModelyardError`.
    """

    def __init__(
        self, session: aiohttp.ClientSession, url: str, key: str, trace: Mapping[str, str]
    ) -> None:
        self._session, self._url = session, url
        self._headers = {"Authorization": f"Bearer {key}", **trace}

    async def entities(self, model: str, texts: Sequence[str]) -> list[list[dict[str, Any]]]:
        """Return each text's entities, with `label`, `text`, `start`, `end` and `score`."""
        return [item["entities"] for item in await self._infer("/v1/entities", model, texts)]

    async def classify(self, model: str, texts: Sequence[str]) -> list[dict[str, Any]]:
        """Return each text's `label`, and its `scores` by label."""
        return await self._infer("/v1/classify", model, texts)

    async def embed(self, model: str, texts: Sequence[str]) -> list[list[float]]:
        return [item["embedding"] for item in await self._infer("/v1/embeddings", model, texts)]

    async def rerank(self, model: str, query: str, documents: Sequence[str]) -> list[float]:
        """Return each document's relevance score, in the order given."""
        body = {"model": model, "query": query, "documents": as_list(documents)}
        results = (await self.post("/v1/rerank", body))["results"] if documents else []
        return [item["relevance_score"] for item in sorted(results, key=lambda r: r["index"])]

    async def chat(self, model: str, messages: Sequence[Mapping[str, Any]], **keys: Any) -> str:
        """Return the reply's text. `keys` are request parameters, such as `max_tokens`."""
        body = {"model": model, "messages": list(messages), **keys}
        reply = await self.post("/v1/chat/completions", body)
        return reply["choices"][0]["message"]["content"] or ""

    async def post(self, path: str, body: Any) -> Any:
        """POST to any inference route, and return the whole JSON response."""
        url = f"{self._url}/{path.lstrip('/')}"
        try:
            async with self._session.post(url, json=body, headers=self._headers) as response:
                reply = await response.json()
        except aiohttp.ClientError as error:
            message = f"The gateway did not respond ({type(error).__name__})."
            raise ModelyardError(Code.UNAVAILABLE, message, "Try again.") from None
        if response.ok:
            return reply
        details = reply["error"] if isinstance(reply["error"], dict) else reply
        error_type = OverloadedError if response.status == 429 else ModelyardError
        failure = error_type(details["code"], details.get("message") or reply["error"])
        failure.retry_after = int(response.headers.get("Retry-After", 1))
        raise failure

    async def _infer(self, path: str, model: str, texts: Sequence[str]) -> list[dict[str, Any]]:
        body = {"model": model, "input": as_list(texts)}
        return list((await self.post(path, body))["data"]) if texts else []
