"""The registry of convertible architectures, keyed by `model_type` in config.json."""

from typing import Any

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.architectures.base import Architecture
from modelyard.packaging.architectures.gemma2 import Gemma2
from modelyard.packaging.architectures.gemma3 import Gemma3
from modelyard.packaging.architectures.gemma4 import Gemma4
from modelyard.packaging.architectures.gemma4_unified import Gemma4Unified
from modelyard.packaging.architectures.gpt2 import GPT2
from modelyard.packaging.architectures.gpt_oss import GptOss
from modelyard.packaging.architectures.granite import Granite
from modelyard.packaging.architectures.granite_moe_hybrid import GraniteMoeHybrid
from modelyard.packaging.architectures.lfm2 import Lfm2
from modelyard.packaging.architectures.llama import Llama
from modelyard.packaging.architectures.ministral import Ministral
from modelyard.packaging.architectures.ministral3 import Ministral3
from modelyard.packaging.architectures.mistral import Mistral
from modelyard.packaging.architectures.multimodal import text_config_of
from modelyard.packaging.architectures.olmo3 import Olmo3
from modelyard.packaging.architectures.phi3 import Phi3
from modelyard.packaging.architectures.qwen2 import Qwen2
from modelyard.packaging.architectures.qwen3 import Qwen3
from modelyard.packaging.architectures.qwen3_5 import Qwen3_5
from modelyard.packaging.architectures.qwen3_5_moe import Qwen3_5Moe
from modelyard.packaging.architectures.qwen3_moe import Qwen3Moe
from modelyard.packaging.architectures.smollm3 import SmolLM3
from modelyard.packaging.config import parse_config

ARCHITECTURES: dict[str, type[Architecture]] = {
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "gpt2": GPT2,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoehybrid": GraniteMoeHybrid,
    "lfm2": Lfm2,
    "llama": Llama,
    "ministral": Ministral,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "olmo3": Olmo3,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen3_5Moe,
    "qwen3_5_text": Qwen3_5,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLM3,
}


def architecture_of(config: dict[str, Any], location: str) -> Architecture:
    """Parse config.json as a supported generative architecture, or raise with the reason."""
    text_config = text_config_of(config)
    model_type = str(text_config.get("model_type"))
    if model_type not in ARCHITECTURES and config.get("auto_map"):
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"{location} needs its own Python code (auto_map), "
            "and a checkpoint's code is never run.",
            "Release a GGUF file of the model.",
        )
    if model_type not in ARCHITECTURES:
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"{location} has the architecture {model_type}, "
            f"but only these can be converted: {', '.join(ARCHITECTURES)}.",
            f"Release a GGUF file of the model, with --original {location} to verify it.",
        )
    settings = text_config | {"model_type": config["model_type"]}
    if config.get("tie_word_embeddings"):  # a multimodal config may say so only at its top level
        settings["tie_word_embeddings"] = config["tie_word_embeddings"]
    return parse_config(ARCHITECTURES[model_type], settings, f"config.json in {location}")
