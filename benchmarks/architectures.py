"""Package, serve and verify a tiny random model of every causal type that transformers lists.

Usage: python -m benchmarks.architectures [MODEL_TYPE ...]

Each runs on the transformers engine in f32, on the CPU. To spare two imports of torch for each
model, the probe and the replica run inside the process that checks them.
"""

import asyncio
import json
import multiprocessing
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from threading import Thread
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from aiohttp import web
from aiohttp.test_utils import TestServer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from modelyard.checks.fidelity.kl import judge_kl
from modelyard.core import machine
from modelyard.core.errors import ModelyardError
from modelyard.engines import replica_server
from modelyard.engines.connection import ReplicaConnection, new_session
from modelyard.engines.decoding.client import DecodingReplica
from modelyard.engines.decoding.server import DecodingServer
from modelyard.engines.transformers import probe
from modelyard.engines.transformers.engine_core import TransformersLoop
from modelyard.engines.transformers.loading import first_position, load_model
from modelyard.engines.transformers.model_runner import TransformersRunner
from modelyard.engines.vocabulary import Vocabulary
from modelyard.kinds import fallback
from modelyard.schemas.launch import Address
from modelyard.schemas.spec import Generation
from modelyard.serving.engine_endpoint import EngineEndpoint
from modelyard.serving.prompter import Prompter
from tests.support import checkpoints
from tests.support.packaged import Packaged

MAX_KL, MAX_PARAMETERS, CONTEXT, SECONDS = 0.002, 100_000_000, 128, 120
# Each size, under the names that configs give it.
SIZES = {
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim lru_width attention_hidden_size "
    "embedding_size input_embedding_size output_embedding_size d_embed",
    128: "intermediate_size ffn_dim decoder_ffn_dim ffn_hidden_size d_inner dff n_inner "
    "intermediate_size_mlp prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank "
    "mamba_chunk_size chunk_size",
    16: "head_dim d_head v_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state "
    "state_size ssm_state_size mamba_d_head mamba_head_dim hidden_size_per_layer_input kv_channels",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head "
    "n_heads decoder_attention_heads num_key_value_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k depth",
    1: "n_group topk_group n_groups first_k_dense_replace",
    24: "sliding_window",
    checkpoints.CONTEXT: "max_position_embeddings n_positions max_seq_len context_length",
    checkpoints.VOCABULARY: "vocab_size vocab_size_per_layer_input",
    0: "pad_token_id num_kv_shared_layers",
}
TINY = {key: size for size, keys in SIZES.items() for key in keys.split()}
TINY |= {"bos_token_id": checkpoints.BOS, "eos_token_id": checkpoints.EOS}
# What the sizes above leave inconsistent in a config.
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 4},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 500.0, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "xlm": {"emb_dim": 64, "causal": True},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
}


def tiny_settings(config: Any) -> dict[str, Any]:
    values = config.to_dict()
    settings: dict[str, Any] = {key: size for key, size in TINY.items() if key in values}
    if "qk_rope_head_dim" in values:  # Latent attention derives this.
        settings.pop("head_dim", None)
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            settings[name] = tiny_settings(part) | {"model_type": part.model_type}
    return settings | ({"is_decoder": True} if "is_decoder" in values else {})


def write_tiny(model_type: str, folder: Path) -> None:
    settings = tiny_settings(transformers.AutoConfig.for_model(model_type))
    config = transformers.AutoConfig.for_model(model_type, **settings | SPECIAL.get(model_type, {}))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MAX_PARAMETERS:
            raise ValueError("it is still too large")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    with torch.no_grad():
        for weight in model.parameters():  # The defaults give nearly uniform outputs.
            if weight.ndim == 2 and min(weight.shape) > 8:
                weight.normal_(0, weight.shape[1] ** -0.5)
        if first_position(model):  # RoBERTa gives padding no position, and never predicts it.
            model.get_output_embeddings().bias[config.pad_token_id] = -100
        model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)
    model.save_pretrained(folder)
    checkpoints.write_tokenizer("bpe", folder)


@asynccontextmanager
async def replica_of(folder: Path) -> AsyncIterator[DecodingReplica]:
    runner = TransformersRunner(load_model(folder, "auto"), "cpu")
    make_loop = partial(TransformersLoop, runner, CONTEXT)
    app = web.Application()
    server = DecodingServer(make_loop, Vocabulary(folder, runner.vocab_size), CONTEXT)
    app.add_routes(web.post(path, handler) for path, handler in server.routes.items())
    async with TestServer(app) as listening, new_session() as session:
        address = Address(f"http://127.0.0.1:{listening.port}", "")
        yield DecodingReplica(ReplicaConnection(address, session))


async def verify(source: Path, scratch: Path) -> str:
    packaged = Packaged(source, scratch, engine="transformers", quant="f32", context=CONTEXT)
    launch, prompter = packaged.launch(8, "transformers"), Prompter.of_artifact(packaged.folder)
    async with replica_of(packaged.folder) as replica, asyncio.timeout(SECONDS):
        pool: Any = SimpleNamespace(generate=replica.generate, replica=lambda: nullcontext(replica))
        endpoint = EngineEndpoint(launch, Generation(), prompter, lambda: pool)
        evidence = judge_kl(await packaged.measure(endpoint, MAX_KL), MAX_KL)
    return "verified" if evidence.verdict == "passed" else f"fails fidelity: {evidence.summary}"


def outcome_of(model_type: str) -> tuple[str, str]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    machine.cores = lambda: 1
    # A failed replica would otherwise exit this process, in the middle of the next model.
    replica_server.start_critical_thread = lambda loop: Thread(target=loop, daemon=True).start()
    fallback.run_probe = lambda config: probe.shape_of(json.loads(config))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            write_tiny(model_type, Path(scratch, "source"))
        except Exception as error:
            return model_type, f"no tiny model: {type(error).__name__}: {error}"
        try:
            return model_type, asyncio.run(verify(Path(scratch, "source"), Path(scratch)))
        except ModelyardError as error:
            return model_type, f"{error.code}: {error.message}"
        except Exception as error:
            return model_type, f"crashes: {type(error).__name__}: {error}"


def main() -> None:
    print(f"{machine.hardware()}, transformers {transformers.__version__}\n")
    model_types, by_class = (
        sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        defaultdict(list),
    )
    with multiprocessing.get_context("spawn").Pool(machine.cores(), maxtasksperchild=40) as pool:
        pending = {name: pool.apply_async(outcome_of, [name]) for name in model_types}
        for model_type, result in pending.items():
            try:
                _, outcome = result.get(2 * SECONDS)
            except multiprocessing.TimeoutError:
                outcome = "no result: its process died or hung"
            print(f"{model_type}: {' '.join(outcome.split()):.260}", flush=True)
            by_class[outcome.partition(":")[0]].append(model_type)
    print(f"\nOf {len(model_types)}:", {name: len(each) for name, each in by_class.items()})


if __name__ == "__main__":
    main()
