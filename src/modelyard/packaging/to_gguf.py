"""Packaging a checkpoint as a GGUF artifact."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import gguf
from tokenizers import Tokenizer

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import copy
from modelyard.core.progress import Meter, Progress, subrange
from modelyard.core.text import pluralize
from modelyard.packaging.gguf import prebuilt
from modelyard.packaging.gguf.header import Header, TensorInfo, read_header
from modelyard.packaging.gguf.quantize import choose_type, file_type, is_quantizable, stored_bytes
from modelyard.packaging.gguf.requantize import missing_quantizer, requantize
from modelyard.packaging.gguf.vocabulary import write_vocabulary
from modelyard.packaging.gguf.writer import GgufEntry, write_gguf
from modelyard.packaging.sources.view import CheckpointView
from modelyard.packaging.tokenizer import (
    load_prompting,
    load_tokenizer,
    save_prompting,
    tokenizer_from_gguf,
)
from modelyard.packaging.weights import CheckedWeights
from modelyard.schemas.artifact import Contents, Prompting
from modelyard.schemas.calibration import MIXED_QUANTS
from modelyard.schemas.quant import QUANTS

ROUNDING = "plain rounding"


class Calibrated(NamedTuple):
    """The tensors to write, and how their values were chosen."""

    entries: list[GgufEntry]
    method: str  # In words, for the report.
    warnings: list[str]
    importance_matrix: Path | None = None  # For llama-quantize.


# It gets the tensors as they would be rounded, and a scratch folder for its results.
Calibrate = Callable[[CheckedWeights, list[GgufEntry], Path, Progress], Calibrated]


def convert(
    view: CheckpointView,
    quant: str,
    folder: Path,
    progress: Progress,
    quantizer: str | None = None,
    calibrate: Calibrate | None = None,
) -> Contents:
    """Convert a transformers checkpoint to GGUF. K-quants need the path of llama-quantize."""
    weights, tokenizer = CheckedWeights(view), load_tokenizer(view.folder)
    prompting = load_prompting(view.folder, tokenizer, weights.architecture.vocab_size)
    base = "q4_0" if quant in MIXED_QUANTS else quant
    if (is_external := QUANTS[base].external) and not quantizer:
        raise missing_quantizer(quant)
    written = weights.lossless_quant if is_external else base
    file, entries = folder / "model.gguf", _entries(weights, written)
    result = Calibrated(entries, ROUNDING if QUANTS[base].bits < 8 else "", [])
    with TemporaryDirectory(dir=folder) as scratch:
        if calibrate:
            result = calibrate(weights, entries, Path(scratch), subrange(progress, 0, 0.9))
            progress = subrange(progress, 0.9, 1)
        write = partial(_write, weights, result.entries, written, tokenizer, prompting)
        if is_external and quantizer:
            write(unquantized := Path(scratch, "unquantized.gguf"), subrange(progress, 0, 0.2))
            quantizing = subrange(progress, 0.2, 1)
            requantize(quantizer, unquantized, file, quant, quantizing, result.importance_matrix)
        else:
            write(file, progress)
    contents = _finish([file], base, tokenizer, prompting)
    warnings = [*contents.warnings, *weights.warnings, *weights.architecture.gguf_warnings()]
    described = {"quant": quant, "method": result.method, "warnings": warnings + result.warnings}
    return contents.model_copy(update=described)


def adopt(
    parts: list[Path], original: CheckpointView | None, folder: Path, progress: Progress
) -> Contents:
    """Package existing GGUF files. They are copied, not linked, since their owner may edit them."""
    header = _read_file_header(parts[0])
    if original:
        tokenizer = load_tokenizer(original.folder)
        _require_same_vocabulary(tokenizer, header)
        vocab_size = len(header.fields["tokenizer.ggml.tokens"])
        prompting = load_prompting(original.folder, tokenizer, vocab_size)
    else:
        tokenizer = tokenizer_from_gguf(header)
        prompting = prebuilt.read_prompting(header)
    count = len(parts)
    files = [
        folder / (f"model-{n:05}-of-{count:05}.gguf" if count > 1 else "model.gguf")
        for n in range(1, count + 1)
    ]
    meter = Meter(progress, sum(part.stat().st_size for part in parts), "copying")
    for part, file in zip(parts, files, strict=True):
        copy(part, file, meter.advance)
    return _finish(files, prebuilt.quant_of(header), tokenizer, prompting)


def _entries(weights: CheckedWeights, quant: str) -> list[GgufEntry]:
    derived = weights.architecture.derived_tensors()
    tensors = [(name, name, tensor) for name, tensor in derived.items()]
    tensors += [(w.name, w.source, w.to_gguf(tensor)) for w, tensor in weights.tensors.items()]
    return [
        GgufEntry(name, source, tensor, choose_type(name, tensor.shape, tensor.dtype, quant))
        for name, source, tensor in tensors
    ]


def _write(
    weights: CheckedWeights,
    entries: list[GgufEntry],
    quant: str,
    tokenizer: Tokenizer,
    prompting: Prompting,
    file: Path,
    progress: Progress,
) -> None:
    architecture = weights.architecture

    def write_metadata(writer: gguf.GGUFWriter) -> None:
        writer.add_file_type(file_type(quant))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architecture.write_metadata(writer)
        write_vocabulary(writer, tokenizer, prompting, architecture.vocab_size)

    write_gguf(file, architecture.gguf_architecture, write_metadata, entries, progress)


def _require_same_vocabulary(tokenizer: Tokenizer, header: Header) -> None:
    tokens = header.fields["tokenizer.ggml.tokens"]
    matching = sum(tokenizer.id_to_token(id) == token for id, token in enumerate(tokens))
    if matching < min(len(tokens), tokenizer.get_vocab_size()) / 2:
        raise ModelyardError(
            Code.INVALID_SPEC,
            "The GGUF file and the source checkpoint have different vocabularies.",
            "Pass the checkpoint that the file was converted from with --original.",
        )


def _read_file_header(file: Path) -> Header:
    with file.open("rb") as stream:
        return read_header(stream, file.name)


def _finish(files: list[Path], quant: str, tokenizer: Tokenizer, prompting: Prompting) -> Contents:
    save_prompting(files[0].parent, tokenizer, prompting)
    tensors = [info for file in files for info in _read_file_header(file).tensors]
    weight_bytes = sum(stored_bytes(info.numel, info.type) for info in tensors)
    return Contents(
        task="chat" if prompting.chat_template else "completion",
        weights=files[0].name,
        quant=quant,
        bytes=sum(file.stat().st_size for file in files),
        bits_per_weight=round(8 * weight_bytes / sum(info.numel for info in tensors), 2),
        tensor_types=dict(sorted(Counter(info.type.name.lower() for info in tensors).items())),
        warnings=_fallback_warnings(tensors, quant),
    )


def _fallback_warnings(tensors: list[TensorInfo], quant: str) -> list[str]:
    """Warn about matrices whose row length is not a multiple of the quantization's block size."""
    block_size = 256 if "_k" in quant or quant.startswith("tq") else 32 if "q" in quant else 1
    matrices = [t for t in tensors if t.name.startswith("blk.") and is_quantizable(t.name, t.shape)]
    misaligned = [info for info in matrices if info.shape[0] % block_size]
    if not misaligned:
        return []
    types = " or ".join(sorted({info.type.name.lower() for info in misaligned}))
    return [
        f"{pluralize(len(misaligned), 'tensor')} fell back to {types}: "
        f"{quant} needs rows in multiples of {block_size}."
    ]
