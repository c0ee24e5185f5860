"""A reader for `pytorch_model.bin` that loads with `weights_only`, so no pickled code runs."""

import pickle
import threading
import zipfile
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.safetensors import non_float_error
from modelyard.packaging.tensor import Floats, LazyTensor

_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_REMAP_BYTES = 128 << 20


class _MappedCheckpoint:
    """The one file of a checkpoint that is memory-mapped at a time.

    Pages that were read count toward the RSS until they are unmapped, so the file is remapped after
    every `_REMAP_BYTES`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: Path | None = None
        self._tensors: dict[str, Any] = {}
        self._mapped = False
        self._bytes_read = 0

    def tensors(self, file: Path, about_to_read: int = 0) -> dict[str, Any]:
        with self._lock:
            if file != self._file or (self._mapped and self._bytes_read > _REMAP_BYTES):
                self._tensors = {}
                self._mapped = zipfile.is_zipfile(file)  # torch's pre-1.6 format cannot be mapped
                self._file, self._tensors, self._bytes_read = file, _load(file, self._mapped), 0
            self._bytes_read += about_to_read
            return self._tensors


@lru_cache(maxsize=2)
def _checkpoint_in(folder: Path) -> _MappedCheckpoint:
    """Keep an adapter loaded beside its base, since merging reads both for every block of rows."""
    return _MappedCheckpoint()


def open_pickled(file: Path) -> dict[str, LazyTensor]:
    return {
        name: LazyTensor(
            tuple(tensor.shape),
            _DTYPES.get(tensor.dtype, str(tensor.dtype)),
            partial(_read_rows, file, name, tensor.nbytes // max(len(tensor), 1)),
        )
        for name, tensor in _checkpoint_in(file.parent).tensors(file).items()
        if isinstance(tensor, torch.Tensor) and tensor.ndim
    }


def _read_rows(file: Path, name: str, row_bytes: int, start: int, stop: int) -> Floats:
    rows = _checkpoint_in(file.parent).tensors(file, row_bytes * (stop - start))[name][start:stop]
    if rows.dtype not in _DTYPES:
        raise non_float_error(name, str(rows.dtype))
    return np.array(rows.detach().float().numpy(), order="C")


def _load(file: Path, mapped: bool) -> dict[str, Any]:
    try:
        loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError:
        loaded = None
    except (RuntimeError, EOFError, OSError) as error:
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"{file.name} is truncated or corrupt: {str(error).partition('.')[0]}.",
            "Download or copy it again.",
        ) from None
    if not isinstance(loaded, dict):
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"{file.name} contains more than a state dict, and a checkpoint's code is never run.",
            "Save the model with save_pretrained, which writes safetensors.",
        )
    return loaded
