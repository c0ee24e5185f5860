"""An encoder in the form that is exported: from the inputs of `engines.onnx.feed` to outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from modelyard.domain.encoding import Encoding, Pooling
from modelyard.jobs.encoder import reads_token_types

# The layers of these know positions only from the embeddings, so texts can be laid end to end.
_STACKS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "electra"), "encoder"),
    "distilbert": "transformer",
}


class Served(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, encoding: Encoding, *, may_pack: bool) -> None:
        super().__init__()
        self.model, self._encoding = model, encoding
        is_causal = getattr(model.config, "is_decoder", False)
        self._stack = _STACKS.get(model.config.model_type) if may_pack and not is_causal else None
        self.inputs = ["input_ids", "attention_mask"]
        self.inputs += ["token_type_ids"] if reads_token_types(model) else []
        self.inputs += ["real", "places"] if self._stack else []

    def forward(self, *tensors: Any) -> Any:
        given = dict(zip(self.inputs, tensors, strict=True))
        if not self._stack:
            return self._output(given)
        stack = getattr(self.model.base_model, self._stack)
        with _packed(stack, given.pop("real"), given.pop("places")):
            return self._output(given)

    def _output(self, given: dict[str, Any]) -> Any:
        model, encoding, attention_mask = self.model, self._encoding, given["attention_mask"]
        if encoding.task == "embed":
            hidden = model(**given).last_hidden_state
            pooled = torch.cat(
                [_pooled(how, hidden, attention_mask) for how in encoding.pooling], 1
            )
            return torch.nn.functional.normalize(pooled) if encoding.normalize else pooled
        if encoding.is_decoder and encoding.task != "entities":
            # transformers looks for the last id that is not padding, which may be the end token.
            hidden = model.base_model(**given).last_hidden_state
            return model.score(_pooled("last", hidden, attention_mask))
        return model(**given).logits


def _pooled(how: Pooling, hidden: Any, mask: Any) -> Any:
    real = mask[..., None].to(hidden.dtype)
    count = real.sum(1, keepdim=True)
    if how == "cls":
        return hidden[:, 0]
    if how == "max":
        return (hidden + (real - 1) * 1e9).amax(1)
    if how == "last":
        return (hidden * real * (real.cumsum(1) == count)).sum(1)
    return (hidden * real / (count if how == "mean" else count.sqrt())).sum(1)


@contextmanager
def _packed(stack: Any, real: Any, places: Any) -> Iterator[None]:
    """Meanwhile the layers see no padding: one row of all real tokens, each text masked apart."""

    def pack(_: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        hidden = positional[0] if positional else named.pop("hidden_states")
        text = real // places.shape[1]
        mask = torch.where(text[:, None] == text[None], 0.0, torch.finfo(hidden.dtype).min)
        row = hidden.flatten(0, 1).index_select(0, real)[None]
        return (row,), named | {"attention_mask": mask[None, None]}

    def unpack(_: Any, given: Any, output: Any) -> None:
        output.last_hidden_state = torch.nn.functional.embedding(places, output[0][0])

    with (
        stack.register_forward_pre_hook(pack, with_kwargs=True),
        stack.register_forward_hook(unpack),
    ):
        yield
