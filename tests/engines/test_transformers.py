"""The fallback for models with no converter. The engine's contract is tested with the others'."""

import json
import threading
from queue import SimpleQueue

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from modelyard import ModelyardError
from modelyard.engines.decoding.output_processor import OutputProcessor
from modelyard.engines.decoding.requests import RequestState
from modelyard.engines.registry import ENGINES, engines_for
from modelyard.engines.transformers import probe
from modelyard.engines.transformers.engine_core import TransformersLoop
from modelyard.engines.transformers.loading import load_model
from modelyard.engines.transformers.model_runner import TransformersRunner
from modelyard.engines.vocabulary import Vocabulary
from modelyard.kinds.generative import GenerativeKind
from modelyard.schemas.generation import Options, Sampling
from tests.support import checkpoints
from tests.support.packaged import Packaged, inspect_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
NEOX_LORA = {"target_modules": ["query_key_value"]}


@pytest.mark.slow
def test_an_adapter_with_no_converter_falls_back_is_verified_and_says_so(
    yard, tiny, name, tmp_path
):
    adapter = checkpoints.write_adapter(tiny("gpt_neox"), tmp_path / "adapter", **NEOX_LORA)

    release = yard.client.release(adapter, name=name, engine="auto")

    fidelity = release.checks["fidelity"]
    assert (release.engine, release.artifact.quant, release.live) == ("transformers", "bf16", True)
    assert fidelity.verdict == "passed"
    assert fidelity.metrics["base_kl"] > 3 * fidelity.metrics["kl"]
    assert "It is not converted" in yard.client.report(release.id)
    assert yard.ask(name).choices[0].finish_reason
    yard.client.teardown(release.id)


@pytest.mark.usefixtures("quick_probe")
def test_an_adapter_that_changes_nothing_is_refused_here_too(tiny, tmp_path):
    adapter = checkpoints.write_adapter(tiny("gpt_neox"), tmp_path / "a", strength=0, **NEOX_LORA)

    with pytest.raises(ModelyardError, match="changes no weight"):
        Packaged(adapter, tmp_path)


@pytest.mark.usefixtures("quick_probe")
@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        ({}, {"engine": "openvino"}, "Leave out --engine"),
        ({}, {"quant": "q4_0"}, "Leave out --quant"),
        ({}, {"quant": "q4_0", "engine": "transformers"}, "Choose from: auto, bf16"),
        ({"model_type": "novel"}, {}, "no architecture novel"),
        ({"model_type": "whisper", "architectures": None}, {}, "encoder-decoder"),
        ({"architectures": ["GPTNeoXForQuestionAnswering"]}, {}, "does not generate text"),
        ({"num_attention_heads": 7}, {}, "cannot build this gpt_neox"),
    ],
)
def test_what_cannot_work_is_refused_at_submission(config, keys, message, tmp_path):
    source = checkpoints.write("gpt_neox", tmp_path / "source")
    checkpoints.edit_json(source / "config.json", **config)

    with pytest.raises(ModelyardError, match=message):
        inspect_checkpoint(source, tmp_path, **keys)


@pytest.mark.usefixtures("quick_probe")
def test_wrappers_prefixes_and_references_to_code_are_left_out_of_the_artifact(tiny, tmp_path):
    source = checkpoints.write("gpt_neox", tmp_path / "source")
    weights = load_file(file := source / "model.safetensors")
    save_file({f"_orig_mod.{name}": each for name, each in weights.items()}, file, {"format": "pt"})
    checkpoints.edit_json(source / "config.json", attn_implementation="owner/kernel")

    folder = Packaged(source, tmp_path).folder

    wrapped, plain = (load_model(each, torch.float32) for each in (folder, tiny("gpt_neox")))
    assert "owner/kernel" not in (folder / "config.json").read_text()
    assert torch.equal(wrapped.get_input_embeddings().weight, plain.get_input_embeddings().weight)


@pytest.mark.parametrize("can_pad", [True, False])
def test_sequences_that_join_and_leave_a_batch_get_the_replies_they_get_alone(
    can_pad, tiny, tmp_path
):
    packaged = Packaged(tiny(), tmp_path)
    runner = TransformersRunner(load_model(tiny(), torch.float32), "cpu")
    assert runner.can_pad
    runner.can_pad, vocabulary = can_pad, Vocabulary(packaged.folder, runner.vocab_size)
    outputs, batch_sizes, generate = SimpleQueue(), set(), runner.generate
    runner.generate = lambda prompts, *rest: (
        batch_sizes.add(len(prompts)) or generate(prompts, *rest)
    )
    loop = TransformersLoop(runner, 64, outputs.put)
    threading.Thread(target=loop.run, daemon=True).start()
    # The second fills the context, while the first still has most of its reply to go.
    work = [([1, 300], 60), ([1, *range(310, 370)], 3), ([1, 400, 401], 20)]

    def replies(work):
        waiting, tokens, unfinished = list(work), {}, len(work)
        while unfinished:
            if waiting:  # Each joins once the one before it has begun.
                prompt, count = waiting.pop(0)
                options = Options(Sampling(max_tokens=count, temperature=0), ignore_eos=True)
                processor = OutputProcessor(0, prompt, options, vocabulary, None)
                tokens[request := RequestState(prompt, [processor], True)] = []
                loop.input_queue.put(request)
            for request, deltas in outputs.get(timeout=60).items():
                tokens[request] += [delta.tokens[0].id for delta in deltas]
                unfinished -= bool(deltas[-1].finish)
        return list(tokens.values())

    assert replies(work) == [replies([each])[0] for each in work]
    assert max(batch_sizes) > 1 or not can_pad


def random_model(model_type, **config):
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | config)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    checkpoints.make_peaked(model)
    return model


def test_roberta_decodes_at_the_positions_that_it_was_trained_with():
    model = random_model("roberta", num_attention_heads=2, is_decoder=True)
    runner, rows = TransformersRunner(model, "cpu"), []

    runner.generate([[5, 6], [7, 8, 9]], 2, lambda logits: rows.append(logits[0]) or [10, 10])

    assert rows[1] == pytest.approx(runner.last_logits([5, 6, 10], 1)[0], abs=1e-3)


def test_a_model_that_mixes_up_the_rows_of_a_batch_decodes_one_sequence_at_a_time():
    assert not TransformersRunner(random_model("rwkv"), "cpu").can_batch


def test_the_text_model_that_is_saved_from_mllama_loads_again(tmp_path):
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.MllamaTextConfig(**sizes, num_attention_heads=8, pad_token_id=0)
    transformers.MllamaForCausalLM(config).save_pretrained(tmp_path)

    assert isinstance(load_model(tmp_path, torch.float32), transformers.MllamaForCausalLM)


def test_a_model_that_reads_its_padding_is_never_padded(tiny):
    model = load_model(tiny(), torch.float32)
    model.model.register_forward_pre_hook(
        lambda _, args, keys: (args, keys | {"attention_mask": None}), with_kwargs=True
    )

    assert not TransformersRunner(model, "cpu").can_pad


def test_a_sliding_window_limits_the_context_only_where_the_engine_ignores_it(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(GenerativeKind, "converted_formats", ("safetensors",))

    shape = inspect_checkpoint(tiny("mistral"), tmp_path)[1].shape

    assert (shape.max_context, shape.sliding_window) == (checkpoints.CONTEXT, 160)


@pytest.mark.parametrize(
    ("options", "is_alike"),
    [
        (Options(Sampling(frequency_penalty=1, top_k=5)), True),
        (Options(Sampling(presence_penalty=1)), False),
        (Options(Sampling(frequency_penalty=1, repetition_penalty=1.1)), False),
        (Options(logit_bias=dict.fromkeys(range(1024), 1)), False),
    ],
)
def test_workers_get_only_requests_that_vllm_would_sample_as_this_engine_does(options, is_alike):
    engines = [ENGINES[name] for name in engines_for("transformers")]

    assert all(engine.samples_like_the_others(options) for engine in engines) == is_alike


@pytest.mark.parametrize("model_type", ["mamba2", "gemma4_text"])
def test_a_config_with_infinity_or_with_sizes_by_layer_is_read(model_type):
    saved = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())

    assert probe.shape_of(saved).parameters > 10**9
