"""Export of an encoder and its pooling as one ONNX graph, from padded token ids to outputs."""

import logging
import warnings
from typing import Any

import torch

from modelyard.core.errors import Code, ModelyardError
from modelyard.jobs.reference.encoder import uses_token_types
from modelyard.schemas.encoding import Encoding, Pooling


class _PooledEncoder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, encoding: Encoding) -> None:
        super().__init__()
        self.model, self._encoding = model, encoding

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> Any:
        model, encoding = self.model, self._encoding
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        inputs |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        if encoding.task == "embed":
            hidden = model(**inputs).last_hidden_state
            pooled = torch.cat(
                [_pool(mode, hidden, attention_mask) for mode in encoding.pooling], 1
            )
            return torch.nn.functional.normalize(pooled) if encoding.normalize else pooled
        if encoding.is_decoder and encoding.task != "entities":
            # transformers takes the last non-pad token, which is wrong if pad and EOS are equal.
            hidden = model.base_model(**inputs).last_hidden_state
            return model.score(_pool("last", hidden, attention_mask))
        return model(**inputs).logits


def _pool(mode: Pooling, hidden: Any, mask: Any) -> Any:
    token_mask = mask[..., None].to(hidden.dtype)
    count = token_mask.sum(1, keepdim=True)
    if mode == "cls":
        return hidden[:, 0]
    if mode == "max":
        return (hidden + (token_mask - 1) * 1e9).amax(1)
    if mode == "last":
        return (hidden * token_mask * (token_mask.cumsum(1) == count)).sum(1)
    return (hidden * token_mask / (count if mode == "mean" else count.sqrt())).sum(1)


def export_graph(model: Any, encoding: Encoding) -> Any:
    names = ["input_ids", "attention_mask"]
    if uses_token_types(model):
        names.append("token_type_ids")
    example = tuple(torch.ones(2, 9, dtype=torch.int64) for _ in names)
    example[1][0, -2:] = 0
    pooled = _PooledEncoder(model, encoding)
    inputs = dict(zip(names, example, strict=True))
    return export_module(pooled, inputs, {0: "texts", 1: "tokens"}, model.config.model_type)


def export_module(module: Any, example: dict[str, Any], axes: dict[int, str], name: str) -> Any:
    """Return the graph of a module with one output. `axes` are dynamic in each of its inputs."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(),
                tuple(example.values()),
                input_names=list(example),
                output_names=["output"],
                dynamic_shapes=[dict(axes) for _ in example],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"torch cannot export this {name} model to ONNX: {cause:.300}",
            "Export it yourself and release that file, or wrap it in a flow.",
        ) from None
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # they contain local file paths
    return graph
