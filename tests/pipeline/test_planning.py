import pytest

from modelyard import ModelyardError, Spec
from modelyard.engines.planning import plan_kv_cache
from modelyard.packaging.architectures import architecture_of
from modelyard.pipeline.planning import launch_request
from modelyard.schemas.checkpoint import Checkpoint, Inputs

GB = 10**9
LLAMA_8B = architecture_of(
    {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
    },
    "test",
).shape()


def fitted(memory, shape=LLAMA_8B, **keys):
    checkpoint = Checkpoint(origin="hub", location="a/b", form="weights", files=[])
    inputs = Inputs(
        kind="generative",
        task="chat",
        format="gguf",
        checkpoint=checkpoint,
        original=None,
        shape=shape,
    )
    request = launch_request(Spec(source="a/b", **keys), inputs, int(8.5 * GB))
    launch = plan_kv_cache("llamacpp", request, memory * GB)
    return launch.context, launch.slots


def test_a_models_size_is_known_from_its_config():
    assert LLAMA_8B.parameters == 8_030_261_248
    assert LLAMA_8B.cache_bytes_per_token == 128 * 1024


@pytest.mark.parametrize(
    ("memory", "context", "slots"), [(64, 8192, 4), (24, 8192, 2), (16, 2048, 1)]
)
def test_slots_give_way_first_and_then_the_context(memory, context, slots):
    assert fitted(memory) == (context, slots)


def test_each_slots_recurrent_state_counts_against_the_memory():
    hybrid = LLAMA_8B.model_copy(update={"state_bytes_per_slot": 2 * GB})

    assert fitted(64, hybrid) == (8192, 2)
    with pytest.raises(ModelyardError, match="KV cache and recurrent state for 32 slots"):
        fitted(64, hybrid, slots=32)


def test_what_the_spec_asks_for_is_kept():
    assert fitted(24, context=32768) == (32768, 1)
    assert fitted(24, slots=8) == (2048, 8)


@pytest.mark.parametrize(
    ("memory", "keys", "message"),
    [
        (8, {}, "8.5 GB of weights"),
        (24, {"context": 131072}, "17.2 GB of KV cache"),
        (999, {"context": 131073}, "131,072 tokens"),
    ],
)
def test_what_cannot_work_is_refused_with_the_figures(memory, keys, message):
    with pytest.raises(ModelyardError, match=message):
        fitted(memory, **keys)
