"""A tiny image classifier on a real server, called in every way that a user can call it."""

import csv
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from transformers import pipeline

from modelyard.cli.render.snippets import example_calls
from modelyard.core.settings import Settings
from modelyard.serving import image_classifier
from tests.support.images import LABELS, data_url, encoded, photo, write_classifier
from tests.support.servers import UNCHECKED, environment, running

PHOTOS = "china.jpg", "flower.jpg"
URLS = [data_url(encoded(photo(name))) for name in PHOTOS]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_classifier(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def expected(source):
    """transformers' scores for each photograph, highest first."""
    results = pipeline("image-classification", source)(URLS)
    return [{each["label"]: each["score"] for each in result} for result in results]


@pytest.fixture(scope="module")
def labels(expected):
    return [next(iter(scores)) for scores in expected]


@pytest.fixture(scope="module")
def yard(source, tmp_path_factory):
    with running(tmp_path_factory.mktemp("home"), access_log=False) as yard:
        yard.client.release(source, name="pets", checks=UNCHECKED)
        yield yard


@pytest.fixture
def folder(tmp_path, labels):
    """The photographs, and a table that labels the first rightly and the second wrongly."""
    for name in PHOTOS:
        (tmp_path / name).write_bytes(encoded(photo(name)))
    wrong = (LABELS.index(labels[1]) + 1) % len(LABELS)
    (tmp_path / "photos.csv").write_text(f"image,label\nchina.jpg,{labels[0]}\nflower.jpg,{wrong}")
    return tmp_path


def test_scores_are_those_of_transformers_pipeline_in_the_order_given(yard, expected, labels):
    data = yard.post("/v1/classify", model="pets", input=URLS * 5)["data"]

    assert data == [
        {"index": n, "label": labels[n % 2], "scores": pytest.approx(expected[n % 2], abs=1e-5)}
        for n in range(10)
    ]
    assert expected[0] != pytest.approx(expected[1], abs=1e-3)


@pytest.mark.parametrize(
    ("path", "input", "status", "message"),
    [
        ("classify", "http://127.0.0.1/cat.png", 400, "never fetches"),
        ("classify", ["data:"] * 33, 413, "the limit is 32"),
        ("embeddings", "A cat", 400, "Call it at /v1/classify"),
    ],
)
def test_a_bad_request_says_what_to_do(path, input, status, message, yard):
    response = yard.http.post(f"/v1/{path}", json={"model": "pets", "input": input})

    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_one_keys_slow_decoding_holds_up_no_other_key(yard, labels, monkeypatch):
    decode, started, finish = image_classifier.call_isolated, threading.Event(), threading.Event()

    def stall_on_pairs(seconds, function, urls, steps):
        if len(urls) == 2:
            started.set()
            assert finish.wait(60)
        return decode(seconds, function, urls, steps)

    monkeypatch.setattr(image_classifier, "call_isolated", stall_on_pairs)
    other = {"Authorization": f"Bearer {yard.client.create_key('other').key}"}
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(yard.client.inference.classify, "pets", URLS)
        assert started.wait(60)
        quick = yard.http.post(
            "/v1/classify", json={"model": "pets", "input": URLS[0]}, headers=other
        )
        finish.set()

    assert quick.json()["data"][0]["label"] == labels[0]
    assert len(slow.result()) == 2


def test_it_answers_the_open_inference_protocol(yard, labels):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [2], "data": URLS}

    assert yard.client.inference.infer("pets", [tensor])["label"]["data"] == labels


def test_an_eval_scores_files_and_names_those_that_fail(yard, folder):
    evidence = yard.client.evals.run("pets", folder / "photos.csv")

    assert evidence.metrics["score"] == 0.5
    assert [case["prompt"] for case in evidence.details["worst"]] == ["flower.jpg"]


@pytest.mark.parametrize("given", ["photos.csv", "."], ids=["table", "folder"])
def test_a_batch_classifies_files(given, yard, folder, labels):
    done = yard.run("batch", "run", given, "--model", "pets", "-o", "out.csv", cwd=folder)

    assert done.returncode == 0, done.stderr
    rows = csv.DictReader((folder / "out.csv").read_text("utf-8-sig").splitlines())
    assert [(row["input"], row["output"]) for row in rows] == list(zip(PHOTOS, labels, strict=True))


def test_a_suite_measures_its_accuracy(yard, folder):
    suite = '[[case]]\nname = "pets"\nrelease = "pets"\naccuracy = {file = "photos.csv", min = 0.9}'
    (folder / "suite.toml").write_text(suite)

    done = yard.run("regress", "suite.toml", cwd=folder)

    assert done.returncode == 1
    assert "Accuracy 50% (1 of 2)" in " ".join(done.stdout.split())


def test_the_printed_examples_work_as_pasted(yard, folder, expected, labels):
    (folder / "china.jpg").rename(folder / "photo.jpg")
    snippets = example_calls(yard.client.show("pets"), yard.url, Settings(home=folder))
    env = environment(yard.home, {"MODELYARD_URL": yard.url})

    table, body = (
        subprocess.check_output(["sh", "-c", each], cwd=folder, env=env, text=True)
        for each in snippets
    )

    assert table.splitlines()[:2] == ["photo.jpg", f"  {expected[0][labels[0]]:.3f}  {labels[0]}"]
    assert json.loads(body)["data"][0]["scores"] == pytest.approx(expected[0], abs=1e-5)


def test_the_playground_classifies_a_chosen_file(yard, folder, expected, visit):
    page = visit(yard.client.sign_in_link().url)
    page.goto(f"{yard.url}/ui/playground")

    page.get_by_label("Image").set_input_files(folder / "photos.csv")
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("alert")).to_contain_text("is not an image file")

    page.get_by_label("Image").set_input_files(folder / "china.jpg")
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#result td.text")).to_have_text(list(expected[0]))
    expect(page.locator("#result td.number")).to_have_text(
        [f"{s:.3f}" for s in expected[0].values()]
    )
