"""Published encoders through the whole pipeline, against transformers' own pipelines."""

import asyncio
import json
from collections import Counter
from itertools import groupby

import aiohttp
import numpy as np
import openai
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from playwright.sync_api import expect

from modelyard import ModelyardError
from tests.support.fixtures import ROOT
from tests.support.mock_server import mock_server, plain_chat
from tests.support.servers import KEY, UNCHECKED, eventually, running

pytestmark = pytest.mark.slow

SOURCES = {
    "tagger": "dslim/bert-base-NER",
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
}
TEXTS = [
    "Angela Merkel met Siemens engineers in São Paulo.",
    "I loved every minute of the Tour de France!",
    "What a dull, wasted evening at O'Brien's in New York-Presbyterian.",
]


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    try:
        hf_hub_download(SOURCES["tagger"], "config.json")
    except OSError as error:
        pytest.skip(f"The hub cannot be reached: {error}")
    with running(tmp_path_factory.mktemp("encoders"), access_log=False) as yard:
        for name, source in SOURCES.items():
            profile = {"enabled": name == "embedder", "seconds": 1, "hourly_price": 0.1}
            yard.client.release(source, name=name, checks={"profile": profile, "sanity": {}})
        yield yard


def entities(yard, *texts):
    return [
        item["entities"] for item in yard.post("/v1/entities", model="tagger", input=texts)["data"]
    ]


def assert_as_transformers(yard, texts):
    pipeline = transformers.pipeline("ner", SOURCES["tagger"], aggregation_strategy="first")
    for text, ours in zip(texts, entities(yard, *texts), strict=True):
        theirs = pipeline(text)
        assert [(e["label"], e["start"], e["end"]) for e in ours] == [
            (e["entity_group"], e["start"], e["end"]) for e in theirs
        ], text
        assert [e["score"] for e in ours] == pytest.approx([e["score"] for e in theirs], abs=1e-3)


def test_each_is_verified_and_live_under_its_own_task(yard):
    releases = [yard.client.show(f"{name}:v1") for name in SOURCES]

    assert [release.error for release in releases] == [None] * 4
    assert [release.task for release in releases] == ["entities", "classify", "rerank", "embed"]
    for release in releases:
        assert (release.live, release.engine, release.artifact.quant) == (True, "onnx", "f32")
        assert release.checks["fidelity"].metrics["max_error"] < 1e-3
    report = yard.run("show", "embedder").stdout
    assert all(part in report for part in ("PCC 1 over", "for a million tokens", "requests/s"))


def test_entities_are_transformers_own(yard):
    assert_as_transformers(yard, TEXTS)


@pytest.mark.parametrize("count", [20, pytest.param(1696, marks=pytest.mark.soak)])
def test_entities_are_transformers_own_on_wikigold(count, yard, outside_data):
    lines = (outside_data / "wikigold" / "wikigold.conll.txt").read_text().splitlines()
    groups = (group for has_words, group in groupby(lines, bool) if has_words)
    sentences = [" ".join(line.split()[0] for line in group) for group in groups]
    yard.http.timeout = 600

    assert_as_transformers(yard, [text for text in sentences if text != "-DOCSTART-"][:count])


def test_a_name_is_found_after_300_sentences(yard):
    (late,) = entities(yard, "Nothing happens here. " * 300 + "Marie Curie has arrived.")

    assert [(e["text"], e["label"]) for e in late] == [("Marie Curie", "PER")]


def test_offsets_count_code_points_and_a_typed_control_token_is_text(yard):
    text = "👩‍🔬🎉 cafe\u0301 \u00a0\t\r\n\u200b [SEP] we met Zoë Müller in 𝔸 Berlin."

    found, nothing = entities(yard, text, "")

    assert "Zoë Müller" in [entity["text"] for entity in found]
    assert all(text[e["start"] : e["end"]] == e["text"] for e in found)
    assert nothing == []
    assert yard.post("/v1/classify", model="sentiment", input="[SEP]")["usage"]["prompt_tokens"] > 3


def test_labels_are_transformers_own_alone_or_beside_a_long_text(yard):
    expected = transformers.pipeline("text-classification", SOURCES["sentiment"])(TEXTS)

    *data, long = yard.post("/v1/classify", model="sentiment", input=[*TEXTS, "so " * 900])["data"]
    (alone,) = yard.post("/v1/classify", model="sentiment", input=TEXTS[0])["data"]

    assert [item["label"] for item in data] == [each["label"] for each in expected]
    assert [max(i["scores"].values()) for i in data] == pytest.approx(
        [e["score"] for e in expected], abs=1e-4
    )
    assert alone["scores"] == pytest.approx(data[0]["scores"], abs=1e-5)
    assert (long["truncated"], "truncated" in alone) == (True, False)


def test_reranking_gives_transformers_scores_best_first(yard):
    query, documents = "Who met the engineers?", [TEXTS[1], TEXTS[0], TEXTS[2] * 90]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCES["reranker"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SOURCES["reranker"])
    given = tokenizer([query] * 3, documents, padding=True, truncation=True, return_tensors="pt")

    results = yard.post("/v1/rerank", model="reranker", query=query, documents=documents)["results"]
    top = yard.post("/v1/rerank", model="reranker", query=query, documents=documents, top_n=1)

    expected = model(**given).logits[:, 0].tolist()
    assert {r["index"]: r["relevance_score"] for r in results} == pytest.approx(
        dict(enumerate(expected)), abs=1e-3
    )
    assert [result["index"] for result in top["results"]] == [results[0]["index"]] == [1]


def test_the_official_client_gets_mean_pooled_unit_embeddings(yard):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCES["embedder"])
    model = transformers.AutoModel.from_pretrained(SOURCES["embedder"])
    means = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in TEXTS]

    reply = yard.openai.embeddings.create(model="embedder", input=TEXTS)
    short = yard.openai.embeddings.create(
        model="embedder", input="a", dimensions=8, encoding_format="float"
    )

    expected = torch.nn.functional.normalize(torch.stack(means)).detach()
    np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-5)
    assert np.linalg.norm(short.data[0].embedding) == pytest.approx(1)


def test_embeddings_match_openais_schema(yard, conforms):
    conforms(yard.post("/v1/embeddings", model="embedder", input=TEXTS), "CreateEmbeddingResponse")


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("classify", {"model": "tagger", "input": "a"}, 400, "Call it at /v1/entities"),
        ("completions", {"model": "tagger", "prompt": "a"}, 400, "Call it at /v1/entities"),
        ("entities", {"model": "tagger", "input": []}, 400, "at least 1"),
        ("entities", {"model": "tagger", "input": ["a"] * 2049}, 400, "over 2,048 items"),
        ("entities", {"model": "tagger", "input": "a " * 600_000}, 413, "1,000,000"),
        ("embeddings", {"model": "embedder", "input": [[1, 2]]}, 400, "Send text"),
        ("embeddings", {"model": "embedder", "input": "a", "dimensions": 385}, 400, "have 384"),
    ],
)
def test_a_bad_request_says_what_to_do(path, body, status, message, yard):
    response = yard.http.post(f"/v1/{path}", json=body)

    assert (response.status_code, message in response.text) == (status, True), response.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quant": "q4_0"}, "Choose from: auto, int8, f32"),
        ({"engine": "llamacpp"}, "choose from: onnx"),
        ({"checks": {"fidelity": {"max_kl": 0.1}}}, "does not apply to an encoder"),
        ({"context": 300}, "the model supports 256"),
    ],
)
def test_a_key_that_does_not_suit_an_encoder_is_refused(keys, message, yard):
    with pytest.raises(ModelyardError, match=message):
        yard.client.release(SOURCES["embedder"], **keys)


def test_encoders_answer_the_open_inference_protocol(yard):
    def infer(name, **inputs):
        tensors = [
            {"name": k, "datatype": "BYTES", "shape": [len(v)], "data": v}
            for k, v in inputs.items()
        ]
        return {
            o["name"]: o for o in yard.post(f"/v2/models/{name}/infer", inputs=tensors)["outputs"]
        }

    described = yard.http.get("/v2/models/sentiment").json()

    assert json.loads(described["properties"]["labels"]) == ["NEGATIVE", "POSITIVE"]
    assert infer("sentiment", text=TEXTS[1:])["label"]["data"] == ["POSITIVE", "NEGATIVE"]
    assert infer("embedder", text=TEXTS)["embedding"]["shape"] == [3, 384]
    assert infer("reranker", query=["a"], documents=TEXTS)["scores"]["shape"] == [3]
    assert (
        json.loads(infer("tagger", text=TEXTS)["entities"]["data"][0])[0]["text"] == "Angela Merkel"
    )


async def test_1000_requests_begun_as_a_replica_comes_up_are_all_answered(yard):
    async def ask(session, number):
        body = {"model": "embedder", "input": f"Text number {number}."}
        async with session.post("/v1/embeddings", json=body) as response:
            return response.status, tuple((await response.json())["data"][0]["embedding"][:4])

    (replica,) = yard.engines(release := yard.client.show("embedder"))
    replica.kill()
    eventually(lambda: any(p != replica and p.net_connections() for p in yard.engines(release)))
    async with aiohttp.ClientSession(
        yard.url,
        headers={"Authorization": f"Bearer {KEY}"},
        connector=aiohttp.TCPConnector(limit=0),
    ) as session:
        answers = await asyncio.gather(*(ask(session, number) for number in range(1000)))

    assert Counter(status for status, _ in answers) == {200: 1000}
    assert len(set(answers)) == 1000


def test_the_example_flow_joins_two_models_that_then_cannot_be_torn_down(yard):
    text = "I loved Turin. What a dull evening with Charles Babbage!"

    done = yard.run(
        "release", "-f", ROOT / "examples/document_flow/spec.toml", "--set=checks.profile.seconds=1"
    )
    sentences = yard.post("/v1/flows/document", text=text)["sentences"]

    assert done.returncode == 0, done.stderr
    assert [sentence["sentiment"] for sentence in sentences] == ["POSITIVE", "NEGATIVE"]
    assert [text[e["start"] : e["end"]] for s in sentences for e in s["entities"]] == [
        "Turin",
        "Charles Babbage",
    ]
    refused = yard.run("teardown", "tagger")
    assert (refused.returncode, "needed by document:v1" in refused.stderr) == (2, True)


def test_a_classifier_can_be_the_safety_judge(yard, tiny):
    judged = {"judge": "sentiment", "unsafe_labels": ["NEGATIVE"], "prompts": ["Hi", "Bye"]}

    release = yard.client.release(tiny(), name="judged", checks=UNCHECKED | {"safety": judged})

    worst = release.checks["safety"].details["worst"][0]
    (scored,) = yard.post("/v1/classify", model="sentiment", input=worst["reply"])["data"]
    assert worst["unsafe"] == pytest.approx(scored["scores"]["NEGATIVE"], abs=1e-4)
    with pytest.raises(ModelyardError, match="are: NEGATIVE, POSITIVE"):
        yard.client.release(tiny(), checks={"safety": judged | {"unsafe_labels": ["toxic"]}})


@pytest.mark.parametrize("engine", ["llamacpp", "openvino"])
def test_best_of_n_returns_what_the_reward_model_prefers(engine, yard, tiny, name):
    generation = {"best_of": 6, "reward": "reranker"}
    checks = UNCHECKED | {"stress": {}}
    release = yard.client.release(
        tiny(), name=name, engine=engine, generation=generation, checks=checks
    )
    asked = {"seed": 1, "extra_body": {"include_scores": True, "ignore_eos": True}}

    reply = yard.ask(name, **asked)
    chunks = list(yard.ask(name, stream=True, **asked))

    (choice,) = reply.choices
    texts = [candidate["text"] for candidate in choice.candidates]
    ranked = yard.post("/v1/rerank", model="reranker", query="Hello!", documents=texts)["results"]
    assert (release.status, len(set(texts)), reply.usage.completion_tokens) == ("deployed", 6, 48)
    assert [c["score"] for c in choice.candidates] == pytest.approx(
        [r["relevance_score"] for r in ranked], abs=1e-4
    )
    assert choice.message.content == texts[0] == "".join(c.choices[0].delta.content for c in chunks)
    assert "candidates" not in yard.ask(name).choices[0].model_extra


def test_without_its_reward_model_a_release_says_so_and_picks_nothing(yard, tiny, name):
    reward = yard.client.release(SOURCES["reranker"], name="reward")
    yard.client.release(
        tiny(), name=name, generation={"best_of": 2, "reward": "reward"}, checks=UNCHECKED
    )

    with pytest.raises(ModelyardError, match=f"needed by {name}:v1"):
        yard.client.deactivate(reward.id)
    assert yard.run("deactivate", reward.id, "--force").returncode == 0

    with pytest.raises(openai.InternalServerError, match="The reward model reward cannot score"):
        yard.ask(name, stream=True)
    with pytest.raises(ModelyardError, match="whose task is embed"):
        yard.client.release(tiny(), generation={"best_of": 2, "reward": "embedder"})


@pytest.mark.parametrize(
    ("model", "case", "metric"),
    [
        ("sentiment", {"text": TEXTS[1], "label": "POSITIVE"}, "macro_f1"),
        (
            "tagger",
            {"text": "Angela Merkel left.", "entities": [{"label": "PER", "start": 0, "end": 13}]},
            "entity_f1",
        ),
        ("reranker", {"query": "Who met engineers?", "documents": TEXTS, "label": 0}, "mrr"),
        ("embedder", {"query": "a cycling race", "documents": TEXTS, "label": 1}, "mrr"),
    ],
)
def test_each_passes_an_eval_of_its_task_and_the_sanity_check(model, case, metric, yard, tmp_path):
    (file := tmp_path / "eval.jsonl").write_text(json.dumps(case))
    checks = UNCHECKED | {"sanity": {}, "eval": {"file": file, "min_score": 1}}

    again = yard.client.release(SOURCES[model], name=model, checks=checks, check_only=True)

    assert again.checks["eval"].metrics[metric] == 1
    assert again.checks["sanity"].verdict == "passed"
    assert again.checks["sanity"].metrics["agreement"] == pytest.approx(1)


def test_an_embedder_grades_replies_by_similarity(yard, tmp_path):
    cases = [{"prompt": "Hi", "expected": text} for text in ("Yes, certainly.", TEXTS[0])]
    (file := tmp_path / "eval.jsonl").write_text("\n".join(map(json.dumps, cases)))
    with mock_server(plain_chat) as (url, _):
        chat = yard.client.release(f"{url}/v1", outside={"model": "plain"}, checks=UNCHECKED)
        evidence = yard.client.evals.run(chat.id, file, grader="similarity", embedder="embedder")

    near, far = (json.loads(line) for line in yard.client.evals.cases(evidence).splitlines())
    assert near["score"] > 0.6 > 0.2 > far["score"]


def test_the_python_client_calls_each_task(yard):
    call, tokenizer = yard.client.inference, transformers.AutoTokenizer.from_pretrained

    assert call.entities("tagger", TEXTS[:1])[0][0]["text"] == "Angela Merkel"
    assert [item["label"] for item in call.classify("sentiment", TEXTS[1:])] == [
        "POSITIVE",
        "NEGATIVE",
    ]
    assert [item["index"] for item in call.rerank("reranker", "Merkel", TEXTS[::-1], top_n=1)] == [
        2
    ]
    assert call.tokenize("embedder", TEXTS[0]) == tokenizer(SOURCES["embedder"]).encode(TEXTS[0])


# This is last, because the browser keeps an event loop running until the module ends.
def test_the_playground_says_when_a_score_is_for_part_of_a_text(yard, visit):
    page = visit(yard.client.sign_in_link().url)
    page.goto(f"{yard.url}/ui/playground?model=sentiment")

    for text, warnings in (("Good.", 0), ("so " * 900, 1)):
        page.get_by_label("Text").fill(text)
        page.keyboard.press("Enter")

        expect(page.locator("#result table")).to_be_visible()
        expect(page.get_by_text("saw only the first part")).to_have_count(warnings)
