"""Files and folders of images become `data:` URLs, and reach only models that take images."""

import json

import pytest
from PIL import Image

from modelyard import ModelyardError
from modelyard.checks.eval.graders import resolve_cases
from modelyard.client import eval_files
from modelyard.client.eval_files import read_eval_file
from modelyard.client.prompt_files import read_prompts
from modelyard.client.request_files import write_requests
from modelyard.schemas.images import abbreviated, from_data_url
from tests.support.images import data_url, encoded

IMAGE, PATH = encoded(Image.new("RGB", (4, 4))), "val/cat/my; cät.png"


@pytest.fixture
def write(tmp_path):
    (tmp_path / PATH).parent.mkdir(parents=True)
    (tmp_path / PATH).write_bytes(IMAGE)

    def write(content, name="eval.jsonl"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("content", "name", "shown"),
    [
        ({"image": PATH, "label": "cat"}, "eval.jsonl", PATH),
        ({"image": {"bytes": None, "path": PATH}, "label": 0}, "eval.jsonl", PATH),
        (f"File name,label\n{PATH},cat\n", "metadata.csv", PATH),
        ({"image": data_url(IMAGE, ""), "label": "cat"}, "eval.jsonl", "data:image/png;base64,…"),
    ],
)
def test_a_row_names_an_image_beside_its_file(content, name, shown, write):
    file = read_eval_file(write(content, name))
    (case,) = resolve_cases(file, None, "classify_image", ["cat", "dog"])

    assert from_data_url(case.prompt) == IMAGE
    assert (abbreviated(case.prompt), case.expected, case.grader) == (shown, "cat", "label")


def test_a_folders_subfolders_are_its_labels(write, tmp_path):
    write("", "val/cat/._hidden.png")
    write("", "val/README.md")
    (tmp_path / "val/linked").symlink_to("cat")

    cases = read_eval_file(tmp_path / "val").cases

    assert [(abbreviated(case.prompt), case.expected) for case in cases] == [
        ("cat/my; cät.png", "cat"),
        ("linked/my; cät.png", "linked"),
    ]


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("gone.png", "is not a file"),
        ("val", "is not a file"),
        ("eval.jsonl", "is not an image file"),
        ("http://127.0.0.1/cat.png", "never fetches"),
    ],
)
def test_a_bad_image_is_refused_with_its_line(image, cause, write):
    with pytest.raises(ModelyardError, match=f"line 1, has the image '{image}'.*{cause}"):
        read_eval_file(write({"image": image, "label": "cat"}))


def test_an_evals_images_count_towards_its_size_limit(write, monkeypatch):
    monkeypatch.setattr(eval_files, "MAX_EVAL_BYTES", 100)

    with pytest.raises(ModelyardError, match="too large in base64"):
        read_eval_file(write({"image": PATH}))


@pytest.mark.parametrize(
    ("row", "task", "problem"),
    [
        ({"image": PATH}, "classify", "has an image"),
        ({"image": PATH}, "chat", "has an image"),
        ({"text": "A cat", "image": PATH}, "classify_image", "has text"),
    ],
)
def test_no_model_is_sent_the_wrong_kind_of_input(row, task, problem, write, tmp_path):
    file, routes = write(row | {"label": "cat"}), ["/v1/classify", "/v1/chat/completions"]

    with pytest.raises(ModelyardError, match=f"line 1, {problem}"):
        resolve_cases(read_eval_file(file), None, task, ())
    with pytest.raises(ModelyardError, match=f"line 1, {problem}"):
        write_requests(file, tmp_path / "requests", "m", {}, lambda _: ("m:v1", task), routes)


def test_images_are_not_taken_as_the_prompts_of_a_check(write):
    with pytest.raises(ModelyardError, match="line 1, has an image"):
        read_prompts(write({"image": PATH}))
