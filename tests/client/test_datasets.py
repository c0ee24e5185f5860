"""The contract of the dataset reader, which every consumer keeps for every layout."""

import ast
import csv
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import modelyard
from modelyard import ModelyardError
from modelyard.checks.baseline.examples import read_examples
from modelyard.client.answer_files import AnswerFile
from modelyard.client.eval_files import read_eval_file
from modelyard.client.prompt_files import read_prompts
from modelyard.client.request_files import write_requests
from modelyard.client.specs import load_spec
from modelyard.regression.logs import folded_warnings
from modelyard.regression.plans import read_suite
from modelyard.schemas.tasks import ROUTES
from modelyard.serving.encoder import EncoderEndpoint
from modelyard.serving.text_endpoint import TextEndpoint

ASK, FACT, ANSWER, RULE = "Shorten this.", 'The "Möwe" leaves; be early, then.', "Noon.", "Be kind."
JOINED = f"{ASK}\n\n{FACT}"
OPENING = f"### Instruction:\n{ASK}\n\n### Input:\n{FACT}\n\n### Response:"
TRANSCRIPT = f"Human: Hi\n\nAssistant: Hello\n\nHuman: {ASK}\n\nAssistant:"
ALPACA = {"instruction": ASK, "input": FACT, "output": ANSWER}
TOOLS = [{"type": "function", "function": {"name": "find"}}]


def turn(role, content):
    return {"role": role, "content": content}


SYSTEM, USER, REPLY = turn("system", RULE), turn("user", ASK), turn("assistant", ANSWER)
WORSE, EARLIER = turn("assistant", "Never."), [turn("user", "Hi"), turn("assistant", "Hello")]
SHAREGPT = [
    {"from": speaker, "value": text}
    for speaker, text in (("human", "Hi"), ("gpt", "Hello"), ("human", ASK), ("gpt", ANSWER))
]
PARTS = [{"type": "text", "text": "Shorten "}, {"type": "text", "text": "this."}]

# Each layout has a row, the prompt to send, and the columns that its warning names, if it has one.
LAYOUTS = {
    "prompt": ({"id": "a", "prompt": ASK, "expected": ANSWER}, ASK, ""),
    "Alpaca": (ALPACA, JOINED, "instruction input"),
    "Alpaca, no input": (ALPACA | {"input": ""}, ASK, ""),
    "Alpaca, text": (ALPACA | {"text": f"{OPENING}\n{ANSWER}"}, JOINED, "instruction input text"),
    "Alpaca, bare text": (
        ALPACA | {"text": f"{ASK} {FACT} {ANSWER}"},
        JOINED,
        "instruction input text",
    ),
    "Alpaca, answer in prompt": (
        ALPACA | {"prompt": f"{OPENING}\n{ANSWER}"},
        JOINED,
        "instruction input prompt",
    ),
    "Alpaca, no answer in text": (ALPACA | {"text": OPENING}, OPENING, "text instruction input"),
    "formatted text": ({"text": f"{OPENING}\n{ANSWER}", "output": ANSWER}, OPENING, "text prompt"),
    "prompt and input": ({"prompt": ASK, "input": FACT, "output": ANSWER}, JOINED, "prompt input"),
    "LLaMA-Factory": (
        ALPACA | {"system": RULE, "history": [["Hi", "Hello"]]},
        [SYSTEM, *EARLIER, turn("user", JOINED)],
        "system history instruction input",
    ),
    "Dolly": (
        {"instruction": ASK, "context": FACT, "response": ANSWER},
        JOINED,
        "instruction context",
    ),
    "OpenOrca": (
        {"system_prompt": RULE, "question": ASK, "response": ANSWER},
        [SYSTEM, USER],
        "system_prompt question",
    ),
    "SQuAD": (
        {"context": FACT, "question": ASK, "answers": {"text": [ANSWER], "answer_start": [0]}},
        f"{FACT}\n\n{ASK}",
        "context question",
    ),
    "question": ({"question": ASK, "answer": ANSWER}, ASK, ""),
    "MetaMath": ({"query": ASK, "response": ANSWER}, ASK, ""),
    "MT-Bench": ({"turns": [ASK, "Again."], "expected": ANSWER}, ASK, "turns"),
    "ShareGPT": ({"conversations": SHAREGPT}, [*EARLIER, USER], ""),
    "ShareGPT, other prompt": (
        {"conversations": SHAREGPT[2:], "instruction": RULE},
        [USER],
        "conversations instruction",
    ),
    "OpenAI": ({"messages": [SYSTEM, USER, REPLY | {"weight": 1}]}, [SYSTEM, USER], ""),
    "OpenAI, parts": ({"messages": [turn("user", PARTS), turn("Assistant", [ANSWER])]}, [USER], ""),
    "chat as text": ({"messages": json.dumps([USER, REPLY])}, [USER], ""),
    "chat from pandas": ({"prompt": repr([USER, REPLY])}, [USER], ""),
    "UltraChat": ({"prompt": "Hi", "messages": [USER, REPLY]}, [USER], "messages prompt"),
    "completion": ({"prompt": ASK, "completion": ANSWER}, ASK, ""),
    "completion, chat": ({"prompt": [USER], "completion": [REPLY]}, [USER], ""),
    "preference": ({"prompt": ASK, "chosen": ANSWER, "rejected": "Never."}, ASK, ""),
    "preference, chat": ({"prompt": [USER], "chosen": [REPLY], "rejected": [WORSE]}, [USER], ""),
    "preference, both": ({"prompt": ASK, "chosen": [USER, REPLY], "rejected": [USER]}, ASK, ""),
    "preference, longer": (
        {"prompt": ASK, "chosen": [*EARLIER, USER, REPLY], "rejected": [*EARLIER, USER, WORSE]},
        [*EARLIER, USER],
        "chosen prompt",
    ),
    "implicit, chat": ({"chosen": [USER, REPLY], "rejected": [USER, WORSE]}, [USER], ""),
    "implicit": ({"chosen": f"{ASK} {ANSWER}", "rejected": f"{ASK} No."}, ASK, "chosen rejected"),
    "HH-RLHF": (
        {"chosen": f"{TRANSCRIPT} {ANSWER}", "rejected": f"{TRANSCRIPT} {ANSWER} Or never."},
        TRANSCRIPT,
        "chosen rejected",
    ),
}


def save(folder, rows, suffix=".jsonl"):
    """Save the rows as JSON, or as Excel does in a locale that has a decimal comma."""
    file = folder / f"data{suffix}"
    if suffix == ".csv":
        with file.open("w", encoding="utf-8-sig", newline="") as stream:
            table = csv.writer(stream, delimiter=";")
            table.writerow(map(str.title, rows[0]))
            for row in rows:
                table.writerow(v if isinstance(v, str) else json.dumps(v) for v in row.values())
    elif suffix == ".json":
        file.write_text(json.dumps(rows, indent=2), "utf-16", newline="\r\n")
    else:
        file.write_text("\n".join(map(json.dumps, rows)))
    return file


def batch_bodies(file, task="chat"):
    requests = file.with_name("requests")
    write_requests(file, requests, "m", {}, lambda ref: (ref, task), [ROUTES[task]])
    return [json.loads(line)["body"] for line in requests.read_text("utf-8").splitlines()]


def suite_examples(file):
    return read_examples(Mock(TextEndpoint, task="chat"), file, 8)


def spec_check(name, file):
    return getattr(load_spec({"source": "a/b", "checks": {name: {"prompts": file}}}).checks, name)


def suite_fidelity(file):
    suite = file.with_name("suite.toml")
    suite.write_text(f'[[case]]\nname = "a"\nsource = "a/b"\nfidelity.prompts = "{file.name}"')
    return read_suite(suite).case[0].fidelity.prompts


# These return the prompts that each module sends to a model.
CONSUMERS = {
    "client/prompt_files.py": read_prompts,
    "client/specs.py fidelity": lambda file: spec_check("fidelity", file).prompts,
    "client/specs.py safety": lambda file: [p.prompt for p in spec_check("safety", file).prompts],
    "client/eval_files.py": lambda file: [case.prompt for case in read_eval_file(file).cases],
    "client/request_files.py": lambda file: [body["messages"] for body in batch_bodies(file)],
    "checks/baseline/examples.py": lambda file: [each.input for each in suite_examples(file)],
    "regression/plans.py": suite_fidelity,
}
every_consumer = pytest.mark.parametrize("consumer", CONSUMERS)


@every_consumer
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_whole_prompt_is_sent_and_its_columns_are_named(layout, consumer, tmp_path, caplog):
    row, prompt, named = LAYOUTS[layout]
    if consumer == "client/request_files.py" and isinstance(prompt, str):
        prompt = [turn("user", prompt)]

    for suffix in (".jsonl", ".json", ".csv"):
        caplog.clear()
        assert CONSUMERS[consumer](save(tmp_path, [row], suffix)) == [prompt], suffix
        assert caplog.text.split("`")[1::2] == named.split(), suffix


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_eval_expects_the_answer_of_every_layout(layout, suffix, tmp_path):
    (case,) = read_eval_file(save(tmp_path, [LAYOUTS[layout][0]], suffix)).cases

    assert case.expected == ([ANSWER] if layout == "SQuAD" else ANSWER)


@every_consumer
@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": [turn("user", [*PARTS, {"type": "image_url"}])]}, "type 'image_url'"),
        ({"conversations": [{"from": "observation", "value": "3"}]}, "from 'observation'"),
        ({"messages": [USER, "Noon."]}, "other than a message"),
        ({"messages": f"[{USER}\n {REPLY}]"}, "chat under messages that is not JSON"),
        ({"prompt": json.dumps([USER, REPLY])[:-4]}, "chat under prompt that is not JSON"),
        ({"conversations": f"'{json.dumps(SHAREGPT)}"}, "under conversations that is not JSON"),
        ({"messages": [turn("user", None)]}, "content is not text"),
        ({"messages": [REPLY]}, "holds no prompt"),
        ({"instruction": ASK, "text": FACT}, "both instruction and text"),
        ({"instruction": RULE, "input": [USER, REPLY]}, "chat under input"),
        ({"instruction": "", "text": f"So: {ANSWER}", "output": ANSWER}, "holds no prompt"),
        ({"prompt": "", "chosen": "At noon", "rejected": "At one"}, "holds no prompt"),
    ],
)
def test_a_row_that_cannot_be_sent_whole_is_refused(row, problem, consumer, tmp_path):
    with pytest.raises(ModelyardError, match=f"line 1, .*{problem}"):
        CONSUMERS[consumer](save(tmp_path, [row]))


@every_consumer
def test_a_table_with_two_prompt_columns_of_one_name_is_refused(consumer, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,Prompt\na,b\n")

    with pytest.raises(ModelyardError, match="two columns named prompt"):
        CONSUMERS[consumer](tmp_path / "a.csv")


def modules_that_use(*names):
    """Return the modules, outside the reader, that import or call any of the dotted names."""
    source, found = Path(modelyard.__file__).parent, set()
    for file in source.rglob("*.py"):
        if not any(name.rpartition(".")[2] in file.read_text("utf-8") for name in names):
            continue
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            used = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.ImportFrom):
                used = [f"{node.module}.{alias.name}" for alias in node.names]
            if any(f".{each}".endswith(f".{name}") for each in used for name in names):
                found.add(file.relative_to(source).as_posix())
    return {name for name in found if not name.startswith("client/datasets/")}


def test_every_module_that_reads_datasets_is_among_the_consumers():
    readers = modules_that_use("datasets.read_dataset", "datasets.read_rows")

    # The batch's output only copies the rows that client/request_files.py has sent.
    assert readers - {name.split()[0] for name in CONSUMERS} == {"client/answer_files.py"}


def test_no_other_module_parses_a_file_of_records_itself():
    parsers = [f"record_files.{n}" for n in ("csv_rows", "json_lines", "json_list", "read_lines")]

    assert modules_that_use(*parsers, "records.read_records", "csv.reader", "csv.DictReader") == {
        "core/record_files.py",
        "arena/vote_files.py",  # Votes are not prompts.
        "batches/intake.py",  # This and the next two read OpenAI's request lines.
        "batches/answers.py",
        "client/request_files.py",
    }


def test_the_warning_reaches_standard_error_once_and_a_suites_report_quotes_it(tmp_path):
    file = save(tmp_path, [LAYOUTS["Alpaca, text"][0]] * 3)
    script = (
        "import pathlib, sys; from modelyard.client.prompt_files import read_prompts; "
        "read_prompts(pathlib.Path(sys.argv[1]))"
    )

    with (log := tmp_path / "log").open("w") as stderr:
        subprocess.run([sys.executable, "-c", script, file], stderr=stderr, check=True)

    ((warning, count),) = folded_warnings(log).items()
    assert (warning.split("`")[1::2], count) == (["instruction", "input", "text"], 1)


@pytest.mark.parametrize("column", ["question", "context", "choices", "tools", "images"])
def test_a_column_that_may_be_input_is_named_when_it_is_not_sent(column, tmp_path, caplog):
    assert read_prompts(save(tmp_path, [{"prompt": ASK, column: FACT}])) == [ASK]
    assert f"Not sent: `{column}`" in caplog.text


def test_the_columns_that_an_eval_sends_beside_the_prompt_cause_no_warning(tmp_path, caplog):
    rows = [
        {"prompt": ASK, "choices": ["a", "b"], "label": 0},
        {"prompt": ASK, "tools": TOOLS, "expected": False},
        {"query": ASK, "documents": ["a", "b"], "label": 0},
    ]

    assert len(read_eval_file(save(tmp_path, rows)).cases) == 3
    assert caplog.messages == []


def test_a_tables_rows_without_a_prompt_are_counted(tmp_path, caplog):
    rows = [{"id": "1", "prompt": ASK}, {"id": "2", "prompt": ""}]

    assert read_prompts(save(tmp_path, rows, ".csv")) == [ASK]
    assert "1 row. The first is on line 3" in caplog.text


def test_a_prompt_about_a_chat_stays_text(tmp_path):
    prompts = [f"{json.dumps([USER])} Explain that.", f"Explain {json.dumps([USER])}", "[1, 2]"]

    assert read_prompts(save(tmp_path, [{"prompt": each} for each in prompts])) == prompts


def test_a_classifier_gets_all_of_a_transcript(tmp_path):
    text = f"{TRANSCRIPT} {ANSWER}"

    assert read_prompts(save(tmp_path, [{"text": text, "label": "safe"}])) == [text]


def test_a_model_that_takes_text_refuses_a_system_prompt_by_its_column(tmp_path):
    with pytest.raises(ModelyardError) as refusal:
        batch_bodies(save(tmp_path, [LAYOUTS["OpenOrca"][0]]), "completion")

    assert "system_prompt" in refusal.value.hint


def test_tool_calls_stay_in_the_prompt_and_a_final_call_is_the_answer(tmp_path):
    function = {"name": "find", "arguments": {"order": 17}}
    wire = {"id": "c", "type": "function", "function": function | {"arguments": '{"order": 17}'}}
    call = turn("assistant", None) | {"tool_calls": [wire]}
    result = turn("tool", "None.") | {"tool_call_id": "c"}
    file = save(tmp_path, [{"messages": [USER, call, result, call], "tools": TOOLS}])

    (body,), (case,) = batch_bodies(file), read_eval_file(file).cases

    assert (body["messages"], body["tools"]) == ([USER, call | {"content": ""}, result], TOOLS)
    assert case.prompt[1]["tool_calls"][0]["function"] == function
    assert case.expected == [function]
    with pytest.raises(ModelyardError, match="has tool calls"):
        read_prompts(file)


def test_a_rerankers_documents_may_be_in_a_cell_unless_numpy_wrote_them(tmp_path):
    file = save(tmp_path, [{"query": ASK, "documents": ["a", "b"]}], ".csv")
    assert batch_bodies(file, "rerank")[0]["documents"] == ["a", "b"]

    file = save(tmp_path, [{"query": ASK, "documents": "['a' 'b']"}], ".csv")
    with pytest.raises(ModelyardError, match="documents that is not JSON"):
        batch_bodies(file, "rerank")


def test_a_column_named_body_does_not_make_a_row_a_request(tmp_path):
    file = save(tmp_path, [{"prompt": ASK, "body": FACT}], ".csv")

    assert batch_bodies(file)[0]["messages"] == [USER]


def test_a_batchs_table_of_results_keeps_the_parts_of_each_prompt(tmp_path):
    batch_bodies(source := save(tmp_path, [ALPACA], ".csv"))
    response = {"status_code": 200, "body": {"choices": [{"message": turn("assistant", "Soon.")}]}}
    (tmp_path / "results").write_text(json.dumps({"custom_id": "1", "response": response}))
    answers = AnswerFile(tmp_path / "requests", tmp_path / "results")
    answers.take_in()

    answers.write(tmp_path / "out.csv", source)

    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    names = "input", "output", "instruction", "given_input", "given_output"
    assert [row[name] for name in names] == [JOINED, "Soon.", ASK, FACT, ANSWER]


def test_a_training_reply_does_not_replace_a_golden_baseline(tmp_path):
    rows = [LAYOUTS[name][0] for name in ("completion", "OpenAI", "preference")]

    assert [each.expected for each in suite_examples(save(tmp_path, rows))] == [None] * 3


def test_an_eval_case_keeps_the_form_whose_digest_policies_store(tmp_path):
    rows = [
        {"prompt": ASK, "expected": "4.0", "context": FACT, "Response": "b"},
        {"prompt": ASK, "response": "b", "grader": "refusal"},
    ]

    assert read_eval_file(save(tmp_path, rows)).model_dump(exclude_defaults=True)["cases"] == [
        {"line": 1, "prompt": ASK, "expected": "4.0", "other": {"context": FACT, "Response": "b"}},
        {"line": 2, "prompt": ASK, "grader": "refusal", "other": {"response": "b"}},
    ]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"answer": "Two and two.\n#### 4"}, "4"),
        ({"answer": "Two and two.\n#### 4", "grader": "similarity"}, "Two and two.\n#### 4"),
        ({"label": "4.0"}, "4"),
        ({"label": "1,0", "choices": ["a", "b"]}, "1"),
        ({"label": "1.0", "choices": ["1.0", "2.0"]}, "1.0"),
        ({"expected": "1,5", "grader": "number"}, "1.5"),
        ({"expected": "0,125", "grader": "number"}, "0.125"),
        ({"expected": "1.400,5", "grader": "number"}, "1400.5"),
        ({"expected": "1.400", "grader": "exact"}, "1.400"),
    ],
)
def test_an_expected_number_is_read_as_its_author_meant_it(cells, expected, tmp_path):
    (case,) = read_eval_file(save(tmp_path, [{"question": ASK} | cells], ".csv")).cases

    assert case.expected == expected


def test_a_whole_answer_that_was_saved_as_a_float_is_warned_of(tmp_path, caplog):
    read_eval_file(save(tmp_path, [{"prompt": ASK, "answer": 12.0}], ".csv"))

    assert "such as 4.0" in caplog.text


def test_a_tolerance_may_have_a_decimal_comma(tmp_path):
    row = {"prompt": ASK, "expected": "2", "tolerance": "0,001"}

    assert read_eval_file(save(tmp_path, [row], ".csv")).cases[0].tolerance == 0.001


@pytest.mark.parametrize("number", ["1.400", "1,400"])
def test_an_ambiguous_number_in_a_semicolon_table_is_never_guessed(number, tmp_path, caplog):
    row = {"prompt": ASK, "expected": number}

    read_eval_file(save(tmp_path, [row], ".csv"))
    assert "`number` grader" in caplog.text
    with pytest.raises(ModelyardError, match=r"line 2, .* may be 1400 or 1\.4"):
        read_eval_file(save(tmp_path, [row | {"grader": "number"}], ".csv"))


def test_a_suite_refuses_a_list_of_labels_for_a_classifier(tmp_path):
    model = Mock(EncoderEndpoint, encoding=SimpleNamespace(task="classify", labels=["a", "b"]))

    with pytest.raises(ModelyardError, match=r"line 1, has a list of labels"):
        read_examples(model, save(tmp_path, [{"text": ASK, "label": ["a", "b"]}], ".jsonl"), 8)


@pytest.mark.parametrize(("labels", "expected"), [(["a", "b"], "b"), (["1.0", "2.0"], "1.0")])
def test_a_suite_reads_a_float_label_as_an_index_unless_a_class_has_that_name(
    labels, expected, tmp_path
):
    model = Mock(EncoderEndpoint, encoding=SimpleNamespace(task="classify", labels=labels))

    (example,) = read_examples(model, save(tmp_path, [{"text": ASK, "label": 1.0}], ".csv"), 8)

    assert example.expected == expected
