"""The registry of inference routes. The gateway and batches both take their paths from it."""

from collections.abc import Container

from modelyard.serving.protocol.anthropic import CountTokensRequest, MessagesRequest
from modelyard.serving.protocol.base import ApiRequest, TextApiRequest
from modelyard.serving.protocol.encoding import (
    ClassifyRequest,
    EmbeddingsRequest,
    EntitiesRequest,
    RerankRequest,
)
from modelyard.serving.protocol.openai import ChatRequest, CompletionRequest
from modelyard.serving.protocol.responses import ResponsesRequest

REQUESTS: dict[str, type[ApiRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
    "/v1/embeddings": EmbeddingsRequest,
    "/v1/entities": EntitiesRequest,
    "/v1/classify": ClassifyRequest,
    "/v1/rerank": RerankRequest,
}
# These routes only count a request's tokens, so batches do not take them.
TOKEN_COUNTS: dict[str, type[TextApiRequest]] = {"/v1/messages/count_tokens": CountTokensRequest}


def dialect_of(path: str, headers: Container[str]) -> type[ApiRequest] | None:
    """Return the class that says how a request is authenticated, and how its errors look.

    The route decides. On another path under /v1, such as /v1/models, the client's headers do.
    """
    if kind := REQUESTS.get(path) or TOKEN_COUNTS.get(path):
        return kind
    marked = (k for k in REQUESTS.values() if k.client_header and k.client_header in headers)
    return next(marked, None) if path.startswith("/v1/") else None
