"""What sentence-transformers' modules add to a transformers model, rebuilt for export."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, normalizers

from modelyard.core.errors import Code, ModelyardError
from modelyard.jobs.reference.tokenizers import load_tokenizers
from modelyard.packaging.weights import open_weights
from modelyard.schemas.encoding import Encoding, OutputLayer


class _DenseLayer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: OutputLayer) -> None:
        super().__init__()
        sizes = layer.in_features, layer.out_features
        self.linear = torch.nn.Linear(*sizes, bias=layer.bias)
        self.activation = getattr(torch.nn, layer.activation)()
        self.residual = None
        if layer.residual:
            is_square = layer.in_features == layer.out_features
            self.residual = (
                torch.nn.Identity() if is_square else torch.nn.Linear(*sizes, bias=False)
            )

    def forward(self, vectors: Any) -> Any:
        output = self.activation(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


class _NormLayer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: OutputLayer) -> None:
        super().__init__()
        is_learned = layer.kind == "LayerNorm"
        self.norm = (
            torch.nn.LayerNorm(layer.in_features) if is_learned else torch.nn.functional.normalize
        )

    def forward(self, vectors: Any) -> Any:
        return self.norm(vectors)


def load_library_tokenizer(folder: Path, encoding: Encoding) -> tuple[Tokenizer, bool]:
    """Return the tokenizer as sentence-transformers runs it, and whether it gives token types.

    That library uses transformers' class for the model, which may differ from tokenizer.json.
    """
    loaded, _ = load_tokenizers(folder)
    tokenizer = loaded.backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if encoding.lower_case:
        steps = normalizers.Lowercase(), tokenizer.normalizer
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return tokenizer, "token_type_ids" in loaded.model_input_names


def keep_score_logits(model: Any, tokenizer: Tokenizer, tokens: list[int | str]) -> None:
    """Cut a causal LM's head down to the rows of these tokens."""
    head = model.get_output_embeddings()
    ids = [tokenizer.token_to_id(token) if isinstance(token, str) else token for token in tokens]
    for token, id in zip(tokens, ids, strict=True):
        if id is None or id >= head.out_features:
            raise ModelyardError(
                Code.INVALID_CHECKPOINT,
                f"The score is read from the token {token!r}, which the model does not have.",
                "Save it as a CrossEncoder with a LogitScore module that names its tokens.",
            )
    kept = torch.nn.Linear(head.in_features, len(ids), bias=head.bias is not None)
    kept.load_state_dict({name: weight[ids] for name, weight in head.state_dict().items()})
    model.set_output_embeddings(kept)


def load_layers(folder: Path, layers: list[OutputLayer]) -> Any:
    """Return one module that applies the layers in order."""
    modules = torch.nn.Sequential()
    for layer in layers:
        with torch.device("meta"):  # The config's sizes allocate nothing until the weights agree.
            modules.append(_DenseLayer(layer) if layer.kind == "Dense" else _NormLayer(layer))
        if layer.kind != "Normalize":
            _load_weights(modules[-1], folder, layer)
    return modules


def _load_weights(module: Any, folder: Path, layer: OutputLayer) -> None:
    saved = open_weights(folder / layer.folder)
    shapes = {name: tuple(weight.shape) for name, weight in module.state_dict().items()}
    if {name: tensor.shape for name, tensor in saved.items()} != shapes:
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"The weights in {layer.folder} are not those that its config describes: {shapes}.",
            "Save the model again with sentence-transformers.",
        )
    weights = {name: torch.tensor(tensor.read_all()) for name, tensor in saved.items()}
    module.load_state_dict(weights, assign=True)
