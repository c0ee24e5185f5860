"""Export of an encoder and its pooling as one ONNX graph, from padded token ids to outputs."""

import logging
import warnings
from typing import Any

import torch

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.encoding import Encoding, Pooling


class _PooledEncoder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, layers: Any, encoding: Encoding) -> None:
        super().__init__()
        self.model, self.layers, self._encoding = model, layers, encoding

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any,
        token_type_ids: Any = None,
        pooling_mask: Any = None,
    ) -> Any:
        model, encoding = self.model, self._encoding
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        inputs |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        mask = attention_mask if pooling_mask is None else pooling_mask
        if encoding.pooling:
            return self._embed(model(**inputs).last_hidden_state, mask)
        if encoding.score_tokens:
            true, *false = _pool("last", model(**inputs).logits, mask).split(1, dim=1)
            return true - false[0] if false else true
        if encoding.is_decoder and encoding.task != "entities":
            # transformers takes the last non-pad token. That is wrong for a reward model whose pad
            # is its EOS, but it is what sentence-transformers trains and scores with.
            if encoding.library and model.config.pad_token_id is not None:
                mask = mask * (input_ids != model.config.pad_token_id)
            hidden = model.base_model(**inputs).last_hidden_state
            return model.score(_pool("last", hidden, mask))
        return model(**inputs).logits

    def _embed(self, hidden: Any, mask: Any) -> Any:
        encoding = self._encoding
        pool = _pool if encoding.pool_prompt else _pool_after_prompt
        output = self.layers(torch.cat([pool(mode, hidden, mask) for mode in encoding.pooling], 1))
        output = torch.nn.functional.normalize(output) if encoding.normalize else output
        return output[:, : encoding.truncate_dim] if encoding.truncate_dim else output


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


def _pool_after_prompt(mode: Pooling, hidden: Any, mask: Any) -> Any:
    """Pool with a mask that leaves out the first tokens. If it leaves none, the result is 0."""
    if mode == "cls":
        mode, mask = "last", mask * (mask.cumsum(1) == 1)
    return torch.where(mask.sum(1, keepdim=True) > 0, _pool(mode, hidden, mask), 0)


def export_graph(model: Any, layers: Any, encoding: Encoding, *, token_types: bool) -> Any:
    """Export the model with its pooling, and the `layers` that follow that."""
    names = ["input_ids", "attention_mask"]
    if token_types:
        names.append("token_type_ids")
    if not encoding.pool_prompt:
        names.append("pooling_mask")
    inputs = {name: torch.ones(2, 9, dtype=torch.int64) for name in names}
    inputs["attention_mask"][0, -2:] = 0
    pooled = _PooledEncoder(model, layers, encoding)
    return export_module(pooled, inputs, {0: "texts", 1: "tokens"}, model.config.model_type)


def export_module(module: Any, example: dict[str, Any], axes: dict[int, str], name: str) -> Any:
    """Return the graph of a module with one output. `example` has its arguments, by name.

    `axes` are dynamic in each of them.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(),
                kwargs=example,
                input_names=list(example),
                output_names=["output"],
                dynamic_shapes={name: dict(axes) for name in example},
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
