"""`Client.inference`: the inference routes that OpenAI's SDK lacks."""

from collections.abc import Mapping, Sequence
from typing import Any

from modelyard.client.transport import Transport
from modelyard.core.names import Ref

Json = dict[str, Any]


class InferenceClient:
    """Calls that return what the route does, without its envelope. `model` is a ref.

    An item whose input was cut to fit the model has `"truncated": True`.
    """

    def __init__(self, transport: Transport) -> None:
        self._call = transport.call

    def classify(self, model: str, inputs: Sequence[str]) -> list[Json]:
        """Return the `label`, and the `scores` by label, of each text or image `data:` URL."""
        return self._items("/v1/classify", model, inputs)

    def entities(self, model: str, texts: Sequence[str]) -> list[list[Json]]:
        """Return each text's entities, with `label`, `text`, `start`, `end` and `score`."""
        return [item["entities"] for item in self._items("/v1/entities", model, texts)]

    def rerank(
        self, model: str, query: str, documents: Sequence[str], *, top_n: int | None = None
    ) -> list[Json]:
        """Return the documents' `index` and `relevance_score`, most relevant first."""
        body = {"model": model, "query": query, "documents": as_list(documents), "top_n": top_n}
        return list(self.post("/v1/rerank", body)["results"]) if documents else []

    def tokenize(self, model: str, prompt: str | Sequence[Mapping[str, Any]]) -> list[int]:
        """Return the token ids of a text, or of messages under the release's chat template."""
        content = {"prompt": prompt} if isinstance(prompt, str) else {"messages": list(prompt)}
        return list(self.post("/tokenize", {"model": model, **content})["tokens"])

    def detokenize(self, model: str, tokens: Sequence[int]) -> str:
        return str(self.post("/detokenize", {"model": model, "tokens": list(tokens)})["prompt"])

    def flow(self, model: str, request: Any) -> Any:
        """Send a flow any JSON value, and return its answer."""
        return self.post(f"/v1/flows/{Ref.parse(model)}", request)

    def infer(self, model: str, inputs: Sequence[Mapping[str, Any]]) -> dict[str, Json]:
        """Run Open Inference Protocol tensors, and return the output tensors by name.

        A tensor has `name`, `datatype`, `shape` and `data`.
        """
        response = self.post(f"/v2/models/{Ref.parse(model)}/infer", {"inputs": list(inputs)})
        return {tensor["name"]: tensor for tensor in response["outputs"]}

    def post(self, path: str, body: Any) -> Any:
        """POST to any inference route, and return the whole JSON response."""
        return self._call(object, "POST", f"/{path.lstrip('/')}", json=body)

    def _items(self, path: str, model: str, inputs: Sequence[str]) -> list[Json]:
        body = {"model": model, "input": as_list(inputs)}
        return list(self.post(path, body)["data"]) if inputs else []


def as_list(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError("Pass a list of texts, not a single string.")
    return list(texts)
