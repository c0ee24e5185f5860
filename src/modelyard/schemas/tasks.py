"""Tasks, which determine the routes that a release serves."""

from typing import Literal, get_args

EncoderTask = Literal["entities", "classify", "rerank", "embed", "classify_image"]
Task = Literal["chat", "completion", EncoderTask, "tensor", "flow"]

GENERATING: tuple[Task, ...] = ("chat", "completion")
ENCODING: tuple[Task, ...] = ("entities", "classify", "rerank", "embed")  # Of text.
CLASSIFYING: tuple[Task, ...] = ("classify", "classify_image")

# These have user-defined inputs, so they are timed on the spec's `samples`.
CUSTOM: tuple[Task, ...] = ("tensor", "flow")
ALL_TASKS: tuple[Task, ...] = get_args(Task)

# Tasks that share a route have the same request and response.
ROUTES: dict[Task, str] = {
    "chat": "/v1/chat/completions",
    "completion": "/v1/completions",
    "entities": "/v1/entities",
    "classify": "/v1/classify",
    "classify_image": "/v1/classify",
    "rerank": "/v1/rerank",
    "embed": "/v1/embeddings",
    "tensor": "/v2/models/{model}/infer",
    "flow": "/v1/flows/{model}",
}
INFERENCE_PREFIXES = "/v1/", "/v2/", "/tokenize", "/detokenize"
