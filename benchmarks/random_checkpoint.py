"""Checkpoints of real shapes with random weights, written a block at a time."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from modelyard.packaging.architectures import architecture_of

TOKENIZER_OF = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Width, feed-forward width, layers and heads: Llama 3.2 3B's, and Mistral 7B's.
SHAPES = {"3B": (3072, 8192, 28, 24), "7B": (4096, 14336, 32, 32)}
_POOL = 1 << 24


def write_checkpoint(name: str, folder: Path) -> Path:
    width, inner, layers, heads = SHAPES[name]
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "tie_word_embeddings": name != "7B",
        "dtype": "bfloat16",
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER_OF, file), folder / file)
    weights = architecture_of(config, name).stored_weights()
    shapes = {("" if "lm_head" in w.source else "model.") + w.source: w.shape for w in weights}
    _write_safetensors(folder / "model.safetensors", shapes)
    return folder


def _write_safetensors(file: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    chance = np.random.default_rng(0)
    # Slices of one pool, since drawing billions of numbers takes longer than what is measured.
    pool = _bfloat16(chance.standard_normal(2 * _POOL, dtype=np.float32) * 0.01)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            if len(shape) == 1:
                stream.write(_bfloat16(np.ones(shape, np.float32)).tobytes())
                continue
            for done in range(0, math.prod(shape), _POOL):
                start = chance.integers(_POOL)
                stream.write(pool[start : start + min(_POOL, math.prod(shape) - done)].data)


def _bfloat16(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) >> 16).astype("<u2")
