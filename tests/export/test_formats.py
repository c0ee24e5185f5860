"""Each format's export, without a server. The model card's own examples are run."""

import base64
import re
from io import BytesIO
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import transformers
from PIL import Image

from modelyard.core.progress import ignore_progress
from modelyard.engines.onnx.pixels import build_pixel_values
from modelyard.packaging.exports import ollama
from modelyard.packaging.exports.registry import EXPORTERS
from modelyard.packaging.formats import FORMATS, format_of
from modelyard.packaging.sources.licenses import license_in_card
from modelyard.pipeline.export import Download, export_source
from modelyard.schemas.artifact import Contents
from modelyard.schemas.encoding import ENCODING_FILE
from modelyard.schemas.images import PREPROCESSING_FILE, Preprocessing
from modelyard.schemas.spec import Generation
from modelyard.serving.image_decoding import preprocess
from modelyard.serving.prompter import Prompter
from modelyard.storage.artifacts import ArtifactStore
from tests.storage.test_artifacts import PROVENANCE
from tests.support import checkpoints, encoders
from tests.support.images import data_url, encoded
from tests.support.packaged import Packaged
from tests.support.sentence_transformers import write_embedder
from tests.support.servers import HELLO


@pytest.fixture(scope="module")
def packaged(tiny, tmp_path_factory):
    return Packaged(tiny(), tmp_path_factory.mktemp("gguf"))


def bundle_of(artifact, context=128, **generation):
    manifest = artifact.manifest
    source = export_source("bot", artifact.store, manifest, context, Generation(**generation))
    return EXPORTERS[format_of(manifest).name](source)


def write(artifact, bundle, folder):
    folder.mkdir()
    for copy in bundle.copies:
        blocks = Download(artifact.store, artifact.manifest.digest, copy).blocks(0, copy.size)
        (folder / copy.file.name).write_bytes(b"".join(blocks))
    for name, text in (bundle.texts | {"README.md": bundle.usage}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def test_every_format_but_a_flows_has_an_exporter():
    assert set(FORMATS) - set(EXPORTERS) == {"python"}


def test_the_modelfile_has_the_releases_settings(packaged):
    generation = {"system_prompt": 'Say "hi"\nFROM x', "top_k": -1, "max_tokens": 9, "stop": " Q:"}

    modelfile = bundle_of(packaged, **generation).texts[ollama.MODELFILE]

    assert modelfile == (
        r'''FROM ./model.gguf
TEMPLATE """{{ if .System }}{{ "<|turn|>system\n" }}{{ .System }}{{ "<|end|>\n<|turn|>user\n" }}'''
        r'''{{ else }}{{ "<|turn|>system\nSay \x22hi\x22\nFROM x<|end|>\n<|turn|>user\n" }}{{ end }}
{{- $role := "" }}
{{- range .Messages }}{{ if ne .Role "system" }}
{{- if eq .Role "assistant" }}{{ "<|end|>\n<|turn|>assistant\n" }}
{{- else if $role }}{{ "<|end|>\n<|turn|>user\n" }}
{{- end }}{{ .Content }}{{ $role = .Role }}
{{- end }}{{ end }}
{{- if ne $role "assistant" }}{{ "<|end|>\n<|turn|>assistant\n" }}{{ end }}"""
SYSTEM """Say "hi"
FROM x"""
PARAMETER num_ctx 128
PARAMETER num_predict 9
PARAMETER temperature 1.0
PARAMETER top_k 0
PARAMETER top_p 1.0
PARAMETER min_p 0.0
PARAMETER repeat_penalty 1.0
PARAMETER repeat_last_n 128
PARAMETER stop """ Q:"""
PARAMETER stop """</s>"""
PARAMETER stop """<|end|>"""
'''
    )


@pytest.mark.parametrize("text", ['a"""\nFROM other\nSYSTEM """b', "no\u00a0break"])
def test_text_that_a_modelfile_cannot_quote_never_becomes_a_command(packaged, text):
    bundle = bundle_of(packaged, system_prompt=text, stop=[text])

    modelfile = bundle.texts[ollama.MODELFILE]
    assert set(re.findall(r"(?m)^[A-Z]+", modelfile)) == {"FROM", "TEMPLATE", "PARAMETER"}
    assert (modelfile.count("\nFROM"), modelfile.isascii()) == (0, True)
    assert any("cannot quote the stop string" in warning for warning in bundle.warnings)


def test_a_template_that_ollamas_would_not_match_is_left_out_with_a_warning(packaged):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}\n{% endfor %}"

    bundle = bundle_of(packaged, chat_template=numbered)

    assert "TEMPLATE" not in bundle.texts[ollama.MODELFILE]
    assert any("could not be translated for Ollama" in warning for warning in bundle.warnings)


def test_transformers_loads_safetensors_with_the_releases_prompt_and_settings(
    checkpoint, tmp_path, run_example, monkeypatch
):
    (checkpoint / "chat_template.jinja").write_text("{{ mood }}" + checkpoints.TEMPLATE)
    (checkpoint / "additional_chat_templates").mkdir()
    (checkpoint / "additional_chat_templates" / "tool_use.jinja").write_text("{{ mood }} tools")
    monkeypatch.setattr("modelyard.kinds.base.select_format", lambda *_: "safetensors")
    artifact = Packaged(checkpoint, tmp_path, quant="bf16")
    generation = {"system_prompt": "Be brief.", "chat_template_kwargs": {"mood": "calm"}}
    generation |= {"temperature": 0, "max_tokens": 3, "seed": 1, "stop": ["never"]}

    bundle = bundle_of(artifact, **generation)
    ran = run_example(folder := write(artifact, bundle, tmp_path / "out"))

    prompter = Prompter.of_artifact(artifact.folder).configured(Generation(**generation), 100)
    assert ran["inputs"]["input_ids"][0].tolist() == prompter.encode(HELLO)
    assert len(ran["ids"]) == len(prompter.encode(HELLO)) + 3
    assert ran["tokenizer"].apply_chat_template(HELLO, tools=[{}], tokenize=False) == "calm tools"
    config = transformers.GenerationConfig.from_pretrained(folder)
    assert (set(config.eos_token_id), config.do_sample) == (prompter.end_tokens, False)
    assert (folder / "model.safetensors").read_bytes() == artifact.file.read_bytes()
    assert any(warning.startswith("generation.seed is not") for warning in bundle.warnings)


async def test_the_cards_example_reproduces_an_embedders_vectors(tmp_path, run_example):
    artifact = encoders.Exported(write_embedder(tmp_path / "source"), tmp_path)
    texts = ["Where is my order?", "long " * 300]
    async with artifact.served() as encoder:
        served = await encoder.read(texts)

    bundle = bundle_of(artifact, artifact.launch.context)
    run = run_example(write(artifact, bundle, tmp_path / "out"))["run"]

    np.testing.assert_allclose([run(text) for text in texts], served.items, atol=1e-5)


@pytest.mark.parametrize(
    "card", [b"", b"---\n: [\n---", b"---\n- a\n---", b"---\nlicense: [a]\n---", b"\xff"]
)
def test_a_malformed_card_names_no_license(tmp_path, card):
    (tmp_path / "README.md").write_bytes(card)

    assert license_in_card(tmp_path / "README.md") == ""


@pytest.mark.parametrize("resize", [20, (30, 10)], ids=["shorter edge", "padded"])
def test_the_cards_example_prepares_an_image_as_the_gateway_does(tmp_path, run_example, resize):
    steps = Preprocessing(
        resize=resize, resample=3, crop=(16, 12), scale=[1, 2, 3], offset=[4, 5, 6], is_bgr=True
    )
    (files := tmp_path / "files").mkdir()
    (files / PREPROCESSING_FILE).write_text(steps.model_dump_json())
    (files / ENCODING_FILE).write_text('{"task": "classify_image", "max_tokens": 0}')
    identity = """<ir_version: 10, opset_import: ["": 20]>
        graph (float[B, 3, 12, 16] pixel_values) => (float[B, 3, 12, 16] output) {
            output = Identity(pixel_values)
        }"""
    onnx.save(onnx.parser.parse_model(identity), files / "model.onnx")
    contents = Contents(task="classify_image", weights="model.onnx", quant="f32", bytes=0)
    store = ArtifactStore(tmp_path / "store")
    manifest = store.publish(files, contents, PROVENANCE, ignore_progress)
    artifact = SimpleNamespace(store=store, manifest=manifest)
    image = encoded(Image.frombytes("RGBA", (37, 25), np.random.default_rng(0).bytes(3700)))

    run = run_example(write(artifact, bundle_of(artifact), tmp_path / "out"))["run"]

    (pixels,) = preprocess([data_url(image)], steps)
    expected = build_pixel_values([base64.b64decode(pixels)], steps)
    np.testing.assert_allclose(run(BytesIO(image)), expected[0])
