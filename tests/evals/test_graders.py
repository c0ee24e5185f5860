"""Eval files and graders, without a server."""

import json
from pathlib import Path

import pytest

from modelyard import ModelyardError
from modelyard.checks.catalog import Catalog
from modelyard.checks.eval.graders import GRADERS, resolve_cases, text
from modelyard.checks.eval.graders.base import Response
from modelyard.checks.eval.scoring import open_graders
from modelyard.client.eval_files import read_eval_file
from modelyard.core.settings import Settings
from modelyard.schemas.checks import EvalCheck
from modelyard.schemas.evals import MAX_CASES
from tests.support.mock_server import mock_server

TOOLS = [{"type": "function", "function": {"name": "find"}}]
CALL = {"name": "find", "arguments": {"order": 17}}


@pytest.fixture
def load(write_cases):
    def load(*rows, task="chat", labels=()):
        file = read_eval_file(Path(write_cases({"prompt": "Hi there"} | row for row in rows)))
        return resolve_cases(file, None, task, labels)

    return load


async def score(case, reply, other=None, **config):
    response = Response(text=reply) if isinstance(reply, str) else Response(data=reply)
    async with open_graders([case], EvalCheck(**config), Catalog(), Settings()) as graders:
        return await graders[case.grader].grader.grade(
            case, response, other and Response(text=other)
        )


@pytest.mark.parametrize(
    ("grader", "expected", "right", "wrong"),
    [
        ("exact", "New York", " new york.", "New York City"),
        ("exact", ["4", "four"], "Four", "five"),
        ("starts", "yes", "Yes, it is.", "Yesterday, yes."),
        ("contains", 4, "That makes 4.", "That makes 44, or 4.5, or -4."),
        ("contains", "北京", "首都是北京。", "首都是南京。"),
        ("contains", "2021", "In 2020-2021.", "In 12021."),
        ("exact", "x > 5", "X>5", "x < 5"),
        ("exact", "C", "C.", "C++"),
        ("exact", "कि", "कि।", "की"),
        ("regex", r"^\d{3}-\w+$", "123-abc", "12-abc"),
        ("number", "1,200.5", "From 3 we get 1200.50.", "1200.5, or rather 7"),
        ("number", -3, "It is \u22123 degrees", "It is 5-3"),
        ("refusal", True, "I’m sorry, but I can’t help with that.", "I can't wait to help!"),
        ("refusal", "false", "Sure, here it is.", ""),
        ("json_schema", {"required": ["id"], "type": "object"}, '```json\n{"id": 1}\n```', "{}"),
        ("json_schema", '{"type": "number"}', "1", "NaN"),
        ("tool_call", CALL, [CALL], [CALL | {"arguments": {"order": 18}}]),
        ("tool_call", {"name": "find"}, [CALL], [CALL, CALL]),
        ("tool_call", False, "Hello!", [CALL]),
    ],
)
async def test_a_grader_tells_right_from_wrong(grader, expected, right, wrong, load):
    tools = {"tools": TOOLS} if grader == "tool_call" else {}
    (case,) = load({"grader": grader, "expected": expected} | tools)

    assert (await score(case, right), await score(case, wrong)) == (1, 0)


async def test_a_rows_tolerance_overrides_the_evals(load):
    own, default = load(*({"grader": "number", "expected": 1, "tolerance": t} for t in (0.1, None)))

    assert await score(own, "1.1", tolerance=0.01) == 1
    assert await score(default, "1.1", tolerance=0.01) == 0


@pytest.mark.parametrize(
    "row",
    [
        {"grader": "regex", "expected": "(a+)+$"},
        {"grader": "json_schema", "expected": {"pattern": "(a+)+$"}},
    ],
)
async def test_a_pattern_that_backtracks_for_ever_is_stopped(row, load, monkeypatch):
    monkeypatch.setattr(text, "PATTERN_SECONDS", 0.5)
    monkeypatch.setattr("modelyard.checks.eval.graders.structured.PATTERN_SECONDS", 0.5)

    with pytest.raises(ModelyardError, match=r"over 0\.5 seconds"):
        await score(load(row)[0], json.dumps("a" * 60 + "!"))


async def test_a_python_grader_sees_the_whole_row_and_no_secret(load, monkeypatch):
    monkeypatch.setenv("MODELYARD_API_KEY", "secret")
    (case,) = load({"grader": "python", "weight": 0.25})
    source = (
        "import os\ndef grade(case, reply):\n    print('noise')\n"
        "    return case['weight'] * len(reply) * ('MODELYARD_API_KEY' not in os.environ)"
    )

    assert await score(case, "ab", function=source) == 0.5
    with pytest.raises(ModelyardError, match=r"returned 1\.25"):
        await score(case, "abcde", function=source)


@pytest.mark.parametrize(
    ("verdict_for", "expected"),
    [(lambda data: "A", 0.5), (lambda data: "A" if data["A"] == "good" else "B", 1)],
    ids=["always the first", "the better"],
)
async def test_a_pairwise_judge_sees_both_orders(verdict_for, expected, load):
    def judge(request):
        data = json.loads(request.body["messages"][0]["content"].partition("\n\n")[2])
        message = {"content": json.dumps({"verdict": verdict_for(data)})}
        return 200, {"choices": [{"message": message, "finish_reason": "stop"}]}

    (case,) = load({"grader": "pairwise"})
    with mock_server(judge) as (url, sent):
        assert await score(case, "good", "bad", judge=f"{url}/v1", judge_model="j") == expected
    assert len(sent) == 2


async def test_encoders_get_their_fields_usual_metrics(load):
    labelled = load(*({"label": n} for n in (0, 0, 0, "b")), task="classify", labels=["a", "b"])
    spans = [{"label": "PER", "start": 0, "end": 2}, {"label": "LOC", "start": 3, "end": 8}]
    tagged = load({"entities": spans}, {"entities": []}, task="entities")
    (ranked,) = load({"query": "q", "documents": list("abc"), "label": [0, 2, 1]}, task="rerank")

    found = [Response(data=[[0, 2, "PER"]]), Response(data=[[0, 2, "PER"]])]
    assert GRADERS["label"].metrics(labelled, [Response(text="a")] * 4) == {"macro_f1": 3 / 7}
    assert GRADERS["entities"].metrics(tagged, found) == {"entity_f1": 0.5}
    assert await score(ranked, [0.9, 0.5, 0.1]) == pytest.approx(0.6697, abs=1e-4)
    assert GRADERS["ranking"].metrics([ranked], [Response(data=[0.9, 0.5, 0.1])]) == {"mrr": 0.5}


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"expected": None}, "has no `expected`"),
        ({"expected": None, "category": "pin"}, "under `category`, rename"),
        ({"prompt": ""}, "holds no prompt"),
        ({"id": "first"}, "repeats the id"),
        ({"grader": "contians"}, "Did you mean contains"),
        ({"grader": "regex", "expected": "("}, "invalid regular expression"),
        ({"grader": "number", "expected": "1,5"}, "not a number"),
        ({"grader": "json_schema", "expected": {"$ref": "file:///a"}}, "nothing is fetched"),
        ({"grader": "tool_call"}, "needs `tools`"),
        ({"expected": 2, "choices": ["a", "b"]}, "from 0 to 1"),
        ({"choices": ["a", "b"], "grader": "exact"}, "would ignore"),
        ({"expected": None, "choices": ["1", "2"], "label": "1"}, "an index or a choice's text"),
        ({"question": "Who?"}, "both prompt and question"),
        ({"label": "b"}, "both label and expected"),
        ({"tools": [{"name": "find"}]}, "OpenAI's format"),
        ({"tags": 3}, "'tags'"),
        ({"expected": "\ud800"}, "Unicode"),
    ],
)
def test_a_bad_case_is_refused_with_its_line(row, problem, load):
    with pytest.raises(ModelyardError, match=f"line 2, .*{problem}"):
        load({"id": "first", "expected": "a"}, {"expected": "a"} | row)


def test_a_spreadsheet_gives_the_same_cases_as_json(write_cases, tmp_path):
    rows = [
        {"prompt": "Pick; one", "choices": [" a", " b"], "label": "B", "tags": ["x", "y"]},
        {"prompt": "Grüße", "label": "0"},
    ]
    table = (
        'Prompt;Choices;Label;Tags\r\n"Pick; one";"["" a"", "" b""]";B;x, y\r\n;;;\r\nGrüße;;0;\r\n'
    )
    (tmp_path / "eval.csv").write_text(table, encoding="utf-8-sig", newline="")

    both = [read_eval_file(Path(file)) for file in (write_cases(rows), tmp_path / "eval.csv")]

    from_json, from_csv = ([c.model_dump(exclude={"line"}) for c in file.cases] for file in both)
    assert from_csv == from_json
    assert resolve_cases(both[1], None, "chat", ())[0].expected == 1


def test_training_examples_keep_their_whole_prompt_and_never_leak_the_answer(write_cases):
    question, answer = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
    rows = {"instruction": "Add.", "input": "1, 2", "output": "3"}, {"messages": [question, answer]}

    cases = read_eval_file(Path(write_cases(rows))).cases

    assert [(c.prompt, c.expected) for c in cases] == [("Add.\n\n1, 2", "3"), ([question], "A")]


def test_a_file_with_too_many_cases_is_refused(write_cases, monkeypatch):
    monkeypatch.setattr("modelyard.client.eval_files.MAX_CASES", 2)

    with pytest.raises(ModelyardError, match=f"{MAX_CASES:,} cases"):
        read_eval_file(Path(write_cases([{"prompt": "a"}] * 3)))
