"""LangChain, the Vercel AI SDK and lm-evaluation-harness, against real models."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support.servers import UNCHECKED, running

pytestmark = [pytest.mark.slow, pytest.mark.clients]

PROGRAMS = Path(__file__).with_name("programs")
NODE = "node", "--input-type=module", "-"  # It reads the program from its input.
TEMPLATE = """\
{% if tools %}<|im_start|>system
Write <tool_call>{"name": ..., "arguments": ...}</tool_call>. {{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{{ m.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    with running(tmp_path_factory.mktemp("frameworks"), access_log=False) as yard:
        keys = {"engine": "openvino", "context": 1024, "generation": {"chat_template": TEMPLATE}}
        source = "HuggingFaceTB/SmolLM2-135M-Instruct"
        yard.client.release(source, name="support-bot", checks=UNCHECKED, **keys)
        source = "sentence-transformers/all-MiniLM-L6-v2"
        yard.client.release(source, name="embedder", checks=UNCHECKED)
        yield yard


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize(
    ("argv", "program"), [(("python", "-"), "langchain_calls.py"), (NODE, "vercel_calls.mjs")]
)
def test_a_framework_streams_calls_a_tool_and_gets_json(argv, program, api, programs, run):
    got = json.loads(run(*argv, api, path=programs, input=(PROGRAMS / program).read_text()))

    assert "Paris" in got["plain"]
    assert got["streamed"] == got["plain"]
    assert 0 < got["output_tokens"] <= 40
    assert got["arguments"]["city"] == "Oslo"
    assert got["answer"]
    assert got["structured"]["city"] == "Paris"


def test_langchains_snippet_prints_a_reply_and_an_embedding(snippets, programs, run):
    *reply, vector = run("python", "-c", snippets["LangChain"], path=programs).splitlines()

    assert any(reply)
    assert len(json.loads(vector)) == 4


def test_vercels_snippet_prints_a_reply(snippets, programs, run):
    assert run(*NODE, path=programs, input=snippets["The Vercel AI SDK"]).strip()


def test_the_harness_scores_choices_and_generates(snippets, programs, run, tmp_path):
    cities = list(CAPITALS.values())
    rows = [{"country": country, "city": city} for country, city in CAPITALS.items()]
    (data := tmp_path / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is the city of",
        "doc_to_target": "city",
    }
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": cities},
        "write": {
            "generation_kwargs": {"until": [",", "."], "max_gen_toks": 4},
            "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
        },
    }
    for task, keys in tasks.items():
        (tmp_path / f"{task}.yaml").write_text(yaml.safe_dump({"task": task} | common | keys))
    ours = f"choose,write --include_path {tmp_path} --output_path {tmp_path}"

    run("bash", "-euc", snippets["lm-evaluation-harness"].replace("piqa", ours), path=programs)

    results = json.loads(next(tmp_path.rglob("results_*.json")).read_text())["results"]
    assert results["choose"]["acc,none"] == 1
    assert results["write"]["exact_match,none"] >= 0.75
