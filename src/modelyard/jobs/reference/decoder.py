"""A source decoder under transformers, computing in float32 with little memory.

Weights stay memory-mapped in their saved dtype, and each module's are upcast only during its
forward pass. So the arithmetic is float32 at any model size, and the OS can evict the mapped pages
under memory pressure. Likewise, a GPU holds one module at a time, so the reference fits beside the
replica that is being checked.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from modelyard.core import machine
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.progress import Meter, Progress
from modelyard.engines.transformers.loading import load_model
from modelyard.packaging.sources.view import CheckpointView
from modelyard.packaging.weights import is_saved_from_multimodal, open_weights, strip_wrappers
from modelyard.schemas.scoring import Sample

_MAX_BATCH_TOKENS = 2048  # limits activation memory in one forward pass
_MAX_BATCH_REPLY_TOKENS = 512  # limits logit memory in one forward pass


class ReferenceDecoder:
    def __init__(self, view: CheckpointView, device: str = "cpu") -> None:
        self._device = device
        torch.set_num_threads(machine.cores())
        self._model = self._adapted = load_decoder(view)
        if view.base:
            self._adapted = load_adapter(self._model, view)
        for module in self._adapted.eval().modules():
            _upcast_during_forward(module, device)
        for buffer in self._adapted.buffers():
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            buffer.data = buffer.data.to(device, dtype)
        self._vocab_size = self._model.get_input_embeddings().weight.shape[0]

    @property
    def model(self) -> Any:
        """The transformers model, with any adapter's layers in it."""
        return self._model

    def end_tokens(self, tokenizer_eos: int | None) -> list[int]:
        config = self._model.config
        ids = [tokenizer_eos]
        for source in (config, config.get_text_config(), self._model.generation_config):
            value = getattr(source, "eos_token_id", None)
            ids += value if isinstance(value, list) else [value]
        return sorted({id for id in ids if id is not None and 0 <= id < self._vocab_size})

    def without_adapter(self) -> AbstractContextManager[None]:
        return self._adapted.disable_adapter()  # type: ignore[no-any-return]

    def score(self, samples: list[Sample], progress: Progress) -> list[list[float]]:
        """Return the logprob of each token of each reply."""
        if max(max(*s.prompt, *s.reply) for s in samples) >= self._vocab_size:
            raise ModelyardError(
                Code.INVALID_SPEC,
                "The engine used a token that is not in the source checkpoint's vocabulary.",
                "Pass the checkpoint that these weights were converted from with --original.",
            )
        layers = [m for m in self._adapted.modules() if getattr(m, "weight", None) is not None]
        total = len(layers) * sum(map(_input_length, samples))
        meter = Meter(progress, total, "scoring with the source checkpoint")
        scores: dict[int, list[float]] = {}
        for batch in _batches(samples):
            tokens = sum(map(_input_length, batch))
            hooks = [m.register_forward_hook(lambda *_, n=tokens: meter.advance(n)) for m in layers]
            scores.update(zip(map(id, batch), self._score_batch(batch), strict=True))
            for hook in hooks:
                hook.remove()
        return [scores[id(sample)] for sample in samples]

    def _score_batch(self, batch: list[Sample]) -> list[list[float]]:
        # Causal attention never attends to right padding, so no mask is needed.
        width = max(map(_input_length, batch))
        ids = [(s.prompt + s.reply)[:-1] + [0] * (width - _input_length(s)) for s in batch]
        rows = [row for row, s in enumerate(batch) for _ in s.reply]
        columns = [len(s.prompt) - 1 + offset for s in batch for offset in range(len(s.reply))]
        head = self._model.get_output_embeddings()  # compute logits only at reply positions
        hook = head.register_forward_pre_hook(lambda _, x: (x[0][rows, columns][None],))
        with torch.inference_mode():
            input_ids = torch.tensor(ids, device=self._device)
            logits = self._adapted(input_ids=input_ids, use_cache=False).logits[0]
            chosen = logits[range(len(rows)), [id for s in batch for id in s.reply]]
            logprobs = chosen - logits.logsumexp(-1)
        hook.remove()
        if logprobs.isnan().any():
            raise ModelyardError(
                Code.INVALID_CHECKPOINT,
                "The source checkpoint produces NaN under transformers.",
                "Training diverged or overflowed; release an earlier checkpoint.",
            )
        parts = logprobs.clamp(min=-1e4).split([len(s.reply) for s in batch])
        return [part.tolist() for part in parts]


def _input_length(sample: Sample) -> int:
    return len(sample.prompt) + len(sample.reply) - 1


def _batches(samples: list[Sample]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    for sample in sorted(samples, key=_input_length):
        padded = _input_length(sample) * (len(batch) + 1)
        replies = sum(len(s.reply) for s in (*batch, sample))
        if batch and (padded > _MAX_BATCH_TOKENS or replies > _MAX_BATCH_REPLY_TOKENS):
            yield batch
            batch = []
        batch.append(sample)
    yield batch


def load_decoder(view: CheckpointView) -> Any:
    folder = view.base or view.folder
    # Use the stored dtype, not the config's: loading in a narrower dtype would round the weights.
    stored = {
        t.dtype for t in open_weights(folder).values() if len(t.shape) == 2 and "F" in t.dtype
    }
    half_dtypes = {"BF16": torch.bfloat16, "F16": torch.float16}
    dtype = half_dtypes.get(stored.pop(), torch.float32) if len(stored) == 1 else torch.float32
    # peft skips, with only a warning, every tensor whose name fits no module of the loaded class.
    with_towers = bool(view.base) and is_saved_from_multimodal(view.folder)
    return load_model(folder, dtype, with_towers=with_towers)


def load_adapter(model: Any, view: CheckpointView) -> Any:
    import peft

    embeddings = model.get_input_embeddings().weight
    (name,) = (strip_wrappers(n) for n, weight in model.named_parameters() if weight is embeddings)
    for key, tensor in open_weights(view.folder).items():
        is_embedding = key.startswith(name.removesuffix("weight")) and "lora_" not in key
        is_embedding = is_embedding and not key.endswith("trainable_tokens_delta")
        if is_embedding and tensor.shape != tuple(embeddings.shape):  # tokens were added
            model.resize_token_embeddings(tensor.shape[0], mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, view.folder, torch_device="cpu")


def parameters_read_by(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the named parameters that a module's own forward pass reads.

    Some modules read a child's weight without calling the child: hybrid models do so with a Conv1d,
    and peft does so for trainable tokens and for a LoRA on a parameter.
    """
    is_peft_wrapper = type(module).__name__ in ("TrainableTokensLayer", "ParamWrapper")
    yield from module.named_parameters(prefix, recurse=is_peft_wrapper)
    for name, child in module.named_children():
        if isinstance(child, torch.nn.Conv1d):
            yield from child.named_parameters(f"{prefix}.{name}", recurse=False)


def _upcast_during_forward(module: Any, device: str) -> None:
    parameters = [p for _, p in parameters_read_by(module) if p.is_floating_point()]
    moved = [p for p in parameters if p.dtype != torch.float32 or device != "cpu"]
    swap_during_forward(module, [(p, partial(p.data.to, device, torch.float32)) for p in moved])


def swap_during_forward(module: Any, swaps: list[tuple[Any, Callable[[], Any]]]) -> None:
    """Replace each parameter's data with its function's result during the module's forward pass."""
    if not swaps:
        return
    parameters = [parameter for parameter, _ in swaps]
    stored = [parameter.data for parameter, _ in swaps]

    def swap(*_: Any) -> None:
        for parameter, load in swaps:
            parameter.data = load()

    def restore(*_: Any) -> None:
        for parameter, data in zip(parameters, stored, strict=True):
            parameter.data = data

    module.requires_grad_(False)
    module.register_forward_pre_hook(swap)
    module.register_forward_hook(restore)
