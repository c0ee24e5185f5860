"""Batches on the server's own replicas, with an engine that can be held up."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelyard.batches import runner
from tests.support.batches import as_lines, chats, ended, lines_of, submit
from tests.support.fake_engine import FakeEngine
from tests.support.servers import UNCHECKED, eventually, running

HELD = 9  # the max_tokens of requests that the engine is told to hold


@pytest.fixture(scope="module")
def parts(tiny, tmp_path_factory):
    engine = FakeEngine(tmp_path_factory.mktemp("batches") / "fake")
    with running(
        engine.folder.parent / "home",
        llama_server=engine.program,
        access_log=False,
        unit_requests=4,
    ) as yard:
        yard.client.release(tiny(), name="bot", slots=2, checks=UNCHECKED)
        yield yard, engine


@pytest.fixture
def yard(parts):
    return parts[0]


@pytest.fixture
def engine(parts):
    (parts[1].folder / "requests").unlink(missing_ok=True)
    yield parts[1]
    parts[1].behave()


def held(engine):
    return [request for request in engine.events("requests") if request["n_predict"] == HELD]


def test_a_live_request_takes_a_slot_from_a_batch_which_loses_nothing(yard, engine):
    engine.behave(hold=1, hold_only=HELD)
    id = submit(yard.openai, chats("bot", 6, max_tokens=HELD))
    eventually(lambda: len(held(engine)) == 2)

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda _: yard.ask("bot", timeout=30), range(3)))

    assert [reply.usage.completion_tokens for reply in replies] == [8] * 3
    engine.behave()
    assert ended(yard.openai, id).request_counts.to_dict() == {
        "total": 6,
        "completed": 6,
        "failed": 0,
    }


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_cancelling_and_expiry_keep_what_is_finished(ending, yard, engine):
    engine.behave(hold=1, hold_only=HELD)
    bodies = chats("bot", 10)
    bodies[7]["max_tokens"] = HELD
    id = submit(yard.openai, bodies, window="20s" if ending == "expired" else "24h")

    if ending == "cancelled":
        eventually(lambda: yard.openai.batches.retrieve(id).request_counts.completed == 9)
        assert yard.openai.batches.cancel(id).status == "cancelling"
    batch = ended(yard.openai, id)

    (lost,) = lines_of(yard.openai, batch.error_file_id)
    assert (batch.status, len(lines_of(yard.openai, batch.output_file_id))) == (ending, 9)
    assert (lost["custom_id"], lost["response"], lost["error"]["code"]) == (
        "r7",
        None,
        f"batch_{ending}",
    )
    eventually(
        lambda: (
            "running_requests{" in (page := yard.http.get("/metrics").text)
            and "} 1.0" not in page.partition("running_requests{")[2].partition("\n")[0]
        )
    )


@pytest.mark.slow
def test_batch_run_goes_on_from_where_it_stopped_and_repeats_nothing(yard, engine, tmp_path):
    bodies = chats("ignored", 5)
    bodies[1]["max_tokens"], bodies[2]["n"] = HELD, 0
    (tmp_path / "in.jsonl").write_text(as_lines(bodies), "utf-16")
    command = (
        "batch",
        "run",
        tmp_path / "in.jsonl",
        "--model",
        "bot",
        "--output",
        tmp_path / "out.jsonl",
        "--json",
    )
    engine.behave(hold=1, hold_only=HELD)

    first = yard.run(*command, "--window", "15s")
    engine.behave()
    second, third = yard.run(*command), yard.run(*command)

    counts = [
        [done.json[key] for key in ("answered", "refused", "unanswered")]
        for done in (first, second, third)
    ]
    assert counts == [[3, 1, 1], [4, 1, 0], [4, 1, 0]]
    assert [done.returncode for done in (first, second, third)] == [3, 2, 2]
    assert (len(engine.events("requests")), len(third.json["batches"])) == (5, 2)
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [(line["custom_id"], line["response"]["status_code"]) for line in lines] == [
        (f"r{n}", 400 if n == 2 else 200) for n in range(5)
    ]


@pytest.mark.parametrize(
    ("name", "text", "ids"),
    [
        ("in.csv", "Our list\nID;Prompt\na;=1+1\n;\nb;Why, é?", ["a", "b"]),
        ("in.json", '[\n "=1+1",\n {"prompt": "Why, é?"}\n]', ["1", "2"]),
        ("in.txt", "=1+1\r\n\r\nWhy, é?", ["1", "2"]),
    ],
)
def test_batch_run_takes_plain_prompts_and_writes_csv_that_stays_text(
    name, text, ids, yard, engine, tmp_path
):
    (tmp_path / name).write_text(text, "utf-8-sig")
    engine.behave(pieces=["@SUM(1)", "x", "y"])

    yard.run(
        "batch",
        "run",
        tmp_path / name,
        "--model",
        "bot",
        "-o",
        tmp_path / "out.csv",
        "--set",
        "max_tokens=2",
    )

    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row[:4] for row in csv.reader(file)][1:] == [
            [ids[0], "'=1+1", "'@SUM(1)x", ""],
            [ids[1], "Why, é?", "'@SUM(1)x", ""],
        ]


def test_a_table_comes_back_with_its_own_rows_and_columns(yard, engine, tmp_path):
    (table := tmp_path / "in.csv").write_text("Item No,Prompt,Output\nQ1,Hi,a\nQ2,,b\nQ3,Yo,c\n")
    command = "batch", "run", table, "--model", "bot", "--set", "max_tokens=1", "-o"
    (other := tmp_path / "other.csv").write_text("Not,answers\n")

    done = [yard.run(*command, tmp_path / "out.csv") for _ in range(2)]
    over = yard.run(*command, other)
    typo = yard.run(*command, tmp_path / "out.csv", "--set", "temprature=0")

    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        names = "custom_id", "input", "error", "finish_reason", "release", "item_no", "given_output"
        assert [[row[name] for name in names] for row in csv.DictReader(file)] == [
            ["1", "Hi", "", "length", "bot:v1", "Q1", "a"],
            ["2", "", "It has no prompt.", "", "", "Q2", "b"],
            ["3", "Yo", "", "length", "bot:v1", "Q3", "c"],
        ]
    assert [each.returncode for each in (*done, over, typo)] == [0, 0, 2, 2]
    assert "No prompt in 1 row" in done[0].stderr
    assert (other.read_text(), "Did you mean 'temperature'" in typo.stderr) == (
        "Not,answers\n",
        True,
    )


@pytest.mark.slow
def test_a_run_with_another_choice_of_workers_ends_the_batch_that_had_the_old(
    yard, engine, tmp_path
):
    (tmp_path / "in.jsonl").write_text(as_lines(chats("bot", 2, max_tokens=HELD)))
    command = "batch", "run", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--json"
    engine.behave(hold=1, hold_only=HELD)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(yard.run, *command, "--workers")
        eventually(lambda: held(engine))
        second = pool.submit(yard.run, *command)
        eventually(lambda: first.done())
        engine.behave()

    old, new = map(yard.client.batches.show, second.result().json["batches"])
    assert (old.status, new.status, new.metadata["workers"]) == ("cancelled", "completed", "false")


def test_batch_run_names_the_bad_line_before_it_sends_anything(yard, tmp_path):
    (tmp_path / "in.jsonl").write_text(
        as_lines(chats("bot", 2)) + "\nnull\n" + as_lines(chats("bot", 1))
    )
    before = len(list(yard.openai.files.list()))

    done = yard.run("batch", "run", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")

    assert (done.returncode, len(list(yard.openai.files.list()))) == (2, before)
    assert "Line 4 is not a JSON object" in done.stderr
    assert "Line 5 repeats the custom_id 'r0' of line 1" in done.stderr


def test_an_engine_that_keeps_dying_fails_its_request_alone(yard, engine, monkeypatch):
    monkeypatch.setattr(runner, "RETRY_SECONDS", (0.01,))
    engine.behave(die_after=3)

    dying = ended(yard.openai, submit(yard.openai, chats("bot", 1)))
    short = ended(yard.openai, submit(yard.openai, chats("bot", 1, max_tokens=2)))

    assert lines_of(yard.openai, dying.error_file_id)[0]["response"]["status_code"] == 502
    assert (dying.status, short.request_counts.completed) == ("completed", 1)
