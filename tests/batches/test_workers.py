"""Workers on real engines, honest and not."""

import base64
from pathlib import Path

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

from modelyard.batches import trust
from modelyard.batches.worker import loop
from modelyard.batches.worker.loop import WorkerLoop
from tests.support import cheats, checkpoints, encoders
from tests.support.batches import CHAT, attempts, chats, ended, lines_of, submit, working
from tests.support.packaged import Packaged
from tests.support.servers import HELLO, UNCHECKED, eventually, running


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return checkpoints.write("llama", tmp_path_factory.mktemp("peaked") / "llama", peaked=True)


@pytest.fixture(scope="module")
def yard(source, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "POLL_SECONDS", 0.1)
        patch.setattr(trust, "PROVEN_AFTER", 1)
        with running(
            tmp_path_factory.mktemp("home"), access_log=False, unit_requests=16, check_share=0
        ) as yard:
            yard.client.release(source, name="bot", checks=UNCHECKED)
            yield yard


@pytest.fixture
def work(yard, name, tmp_path):
    """Starts the test's own worker. Batches that it leaves unfinished are cancelled."""
    key = yard.client.create_key(name, "worker").key
    yield lambda *kind, **options: working(yard.url, key, tmp_path, *kind, **options)
    for batch in yard.openai.batches.list():
        if batch.status == "in_progress":
            yard.openai.batches.cancel(batch.id)


def worker_named(yard, name):
    return next(worker for worker in yard.client.batches.workers() if worker.key == name)


def verdict(yard, id, name):
    return eventually(
        lambda: next(
            (a for a in attempts(yard, id, name) if a.validity not in (None, "pending")), None
        )
    )


JSON_FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
SETTINGS = [
    {},
    {"temperature": 0, "stop": ["e", "\n"]},
    {"temperature": 0.3, "n": 2},
    {"temperature": 1.6, "top_k": 20},
    {"top_p": 0.7, "ignore_eos": True},
    {"min_p": 0.1, "repetition_penalty": 1.3},
    {"presence_penalty": 1.5, "frequency_penalty": 0.5, "logit_bias": {"300": 4, "2": 3}},
]


@pytest.mark.parametrize("engine", ["llamacpp", "openvino"])
def test_an_honest_worker_passes_opens_no_port_and_earns_credit(engine, yard, work, name, tmp_path):
    bodies = [body for keys in SETTINGS for body in chats("bot", 2, **{"max_tokens": 40} | keys)]
    kept_here = chats("bot", 1, logprobs=True) + chats(
        "bot", 1, response_format={"type": "json_object"}
    )
    refused = [{"model": "bot", "messages": [{"role": "user", "content": "long " * 999}]}]
    id = submit(yard.openai, bodies + kept_here + refused, workers="only")

    with work(engine=engine):
        batch = ended(yard.openai, id)
        family = [
            p
            for p in psutil.Process().children(recursive=True)
            if str(tmp_path) in " ".join(p.cmdline())
        ]
        assert family
        assert [socket for process in family for socket in process.net_connections("inet")] == []

    own = attempts(yard, id, name)
    assert batch.request_counts.to_dict() == {"total": 17, "completed": 16, "failed": 1}
    assert {(a.state, a.outcome, a.validity, a.cost.engine) for a in own} == {
        ("over", "success", "valid", engine)
    }
    cost = own[0].cost
    assert own[0].checked
    assert (
        min(
            cost.run_seconds,
            cost.cpu_seconds,
            cost.peak_memory,
            cost.peak_disk,
            own[0].figures["tokens"],
        )
        > 0
    )
    replies = [line["response"]["body"] for line in lines_of(yard.openai, batch.output_file_id)]
    direct = yard.post(CHAT, **bodies[2])
    assert (replies[2]["choices"], replies[2]["usage"]) == (direct["choices"], direct["usage"])
    assert (len(replies[4]["choices"]), replies[8]["choices"][0]["finish_reason"]) == (2, "length")
    assert replies[14]["choices"][0]["logprobs"]["content"]
    parameters = sum(
        tensor.numel()
        for tensor in checkpoints.load_file(
            Path(yard.client.show("bot").source, "model.safetensors")
        ).values()
    )
    tokens = sum(reply["usage"]["total_tokens"] for reply in replies[:14])
    assert worker_named(yard, name).credit == pytest.approx(tokens * parameters / 1e12)


def test_a_batch_goes_to_no_worker_unless_its_owner_says_so(yard, work, name):
    with work() as said:
        eventually(lambda: said)
        id = ended(yard.openai, submit(yard.openai, chats("bot", 100))).id

    assert (said, attempts(yard, id, name)) == (["There is no work."], [])


@pytest.fixture
def cheat(request, source, tmp_path):
    if request.param in ("4-bit", "another model"):
        if request.param == "another model":
            source = checkpoints.write(
                "llama", tmp_path / "other", config={"num_hidden_layers": 1}, peaked=True
            )
        other = Packaged(source, tmp_path, quant="q4_0" if request.param == "4-bit" else "q8_0")
        return cheats.on_other_weights(other.manifest, other.folder)
    return {
        "made up": cheats.with_fabricated_tokens(range(300, 500)),
        "greedy": cheats.with_settings(temperature=0),
        "cut off": cheats.truncating(),
        "cut off with an end token": cheats.truncating(checkpoints.EOS),
    }[request.param]


@pytest.mark.parametrize(
    ("cheat", "cause"),
    [
        ("4-bit", "log probabilities are not this artifact's"),
        ("another model", "log probabilities are not this artifact's"),
        ("made up", "too unlikely"),
        ("greedy", "too likely"),
        ("cut off", "is cut off"),
        ("cut off with an end token", "too unlikely"),
    ],
    indirect=["cheat"],
)
def test_a_cheat_is_caught_and_nothing_of_its_is_kept(cheat, cause, yard, work, name):
    id = submit(yard.openai, chats("bot", 16, max_tokens=40), workers="only")

    with work(cheat):
        attempt = verdict(yard, id, name)

    worker = worker_named(yard, name)
    assert (attempt.outcome, attempt.validity, cause in attempt.cause) == (
        "success",
        "invalid",
        True,
    ), attempt
    assert (worker.credit, worker.quota, bool(worker.paused_until)) == (0, 1, True)
    assert yard.openai.batches.retrieve(id).request_counts.completed == 0


@pytest.mark.slow
def test_when_a_proven_worker_is_caught_what_it_did_on_trust_is_checked_again(yard, work, name):
    class Turncoat(cheats.with_settings(temperature=0)):
        async def produce(self, assignment, saved):
            if assignment.unit == f"{first}-1":
                return await WorkerLoop.produce(self, assignment, saved)
            eventually(lambda: worker_named(yard, name).is_proven)
            return await super().produce(assignment, saved)

    first = submit(yard.openai, chats("bot", 32, max_tokens=40), workers="only")
    with work(Turncoat):
        assert ended(yard.openai, first).request_counts.completed == 32
        assert [(a.checked, a.validity) for a in attempts(yard, first)] == [
            (True, "valid"),
            (False, "valid"),
        ]
        second = submit(yard.openai, chats("bot", 16, max_tokens=40), workers="only")
        assert verdict(yard, second, name).validity == "invalid"

    errors = eventually(lambda: yard.openai.batches.retrieve(first).errors).data
    honest, trusted = attempts(yard, first)
    assert (trusted.checked, trusted.validity, len(errors), errors[0].code) == (
        True,
        "invalid",
        16,
        "invalid_answer",
    )
    assert worker_named(yard, name).credit == honest.credit > 0


def test_answers_that_are_found_out_before_the_end_are_made_again(yard, work, name, monkeypatch):
    monkeypatch.setattr(trust, "FIRST_PAUSE_SECONDS", 0.01)
    ways = iter([WorkerLoop, cheats.with_settings(temperature=0), cheats.truncating()])

    class Turncoat(WorkerLoop):
        async def produce(self, assignment, saved):
            eventually(lambda: all(a.validity != "pending" for a in attempts(yard, id)))
            self.__class__ = next(ways, WorkerLoop)
            try:
                return await self.produce(assignment, saved)
            finally:
                self.__class__ = Turncoat

    id = submit(yard.openai, chats("bot", 48, max_tokens=40), workers="only")
    with work(Turncoat):
        batch = ended(yard.openai, id)

    assert [a.validity for a in attempts(yard, id)] == [
        "valid",
        "invalid",
        "invalid",
        "valid",
        "valid",
    ]
    assert (
        batch.request_counts.completed,
        len(lines_of(yard.openai, batch.output_file_id)),
        batch.errors,
    ) == (48, 48, None)


def test_a_failure_shows_its_cause_and_after_three_the_server_does_the_unit(
    yard, work, name, tmp_path, monkeypatch, visit
):
    monkeypatch.setattr(trust, "FIRST_PAUSE_SECONDS", 0.01)
    missing = "error while loading shared libraries: <b>libcudart.so.12</b>: cannot open"
    (program := tmp_path / "llama-server").write_text(
        f"#!/bin/sh\necho '{missing}' >&2; exit 127\n"
    )
    program.chmod(0o755)
    id = submit(yard.openai, chats("bot", 2), workers="only")

    with work(llama_server=str(program)):
        assert ended(yard.openai, id).request_counts.completed == 2

    tried = attempts(yard, id)
    assert [(bool(a.worker), a.outcome) for a in tried] == [(True, "worker_error")] * 3 + [
        (False, "success")
    ]
    assert (
        missing in tried[0].cause,
        missing in tried[0].cost.stderr,
        worker_named(yard, name).quota,
    ) == (True, True, 1)
    page = visit(yard.client.sign_in_link().url)
    for link in ("Batches", id, f"{name} on"):
        page.get_by_role("link", name=link).first.click()
    expect(page.locator("pre")).to_contain_text(missing)
    page.get_by_role("link", name="Workers").click()
    expect(page.get_by_role("row", name=f"{name} on")).to_contain_text("3 worker error")


def test_a_worker_takes_only_what_fits_and_resumes_a_download_and_a_unit(
    yard, work, name, tmp_path
):
    class Interrupted(WorkerLoop):
        async def produce(self, assignment, saved):
            await super().produce(
                assignment.model_copy(update={"items": assignment.items[:5]}), saved
            )
            await loop.asyncio.Event().wait()

    digest = yard.client.show("bot").artifact.digest.removeprefix("sha256:")
    (weights,) = (yard.home / "artifacts" / "sha256" / digest).glob("*.gguf")
    (draft := tmp_path / "worker" / "work" / digest).mkdir(parents=True)
    (draft / weights.name).write_bytes(weights.read_bytes()[:1000])
    (draft / "tokenizer.json").write_bytes(b"damaged")
    id = submit(yard.openai, chats("bot", 8), workers="only")

    with work(memory_gb=0.1) as small:
        eventually(lambda: any("of memory, and 100 MB is free" in line for line in small))
    with work(Interrupted) as first:
        eventually(
            lambda: sum(f.read_text().count("\n") for f in tmp_path.glob("worker/progress/*")) == 5
        )
    with work(engine="auto") as second:
        assert ended(yard.openai, id).request_counts.completed == 8

    assert f"Downloading {weights.name}, from byte 1,000." in first
    assert [line for line in first if "tokenizer" in line] == [
        "Downloading tokenizer.json, from byte 7.",
        "Downloading tokenizer.json.",
    ]
    assert (
        second[0].endswith("of which 5 were saved."),
        any("Downloading" in line for line in second),
    ) == (True, False)
    assert [a.outcome for a in attempts(yard, id)] == ["no_reply", "success"]
    assert [file.read_text() for file in tmp_path.glob("worker/races/*")] == [
        attempts(yard, id)[1].cost.engine
    ]


@pytest.mark.slow
def test_an_encoders_outputs_are_compared_directly(yard, work, name, tmp_path, monkeypatch):
    monkeypatch.setattr(trust, "FIRST_PAUSE_SECONDS", 0.01)
    scales = iter([1.05])

    class Skewed(WorkerLoop):
        async def produce(self, assignment, saved):
            done, scale = await super().produce(assignment, saved), np.float32(next(scales, 1))
            for each in done:
                each.outputs = [
                    base64.b64encode(np.frombuffer(base64.b64decode(o), "<f4") * scale).decode()
                    for o in each.outputs
                ]
            return done

    yard.client.release(
        encoders.write(tmp_path / "tagger", head="ForTokenClassification", labels=["O", "B-X"]),
        name=name,
        checks=UNCHECKED,
    )
    bodies = [
        {"model": name, "input": text} for text in ("Ada met Bob.", ["Hi", "long " * 200], " ")
    ]
    on_server = ended(yard.openai, submit(yard.openai, bodies, "/v1/entities"))
    id = submit(yard.openai, bodies, "/v1/entities", workers="only")

    with work(Skewed):
        batch = ended(yard.openai, id)

    def spans(replies):
        return [
            [(e["start"], e["end"]) for item in reply["data"] for e in item["entities"]]
            for reply in replies
        ]

    assert [(a.validity, a.cause[:22]) for a in attempts(yard, id)] == [
        ("invalid", "Its outputs are off by"),
        ("valid", ""),
    ]
    for each in (batch, on_server):
        replies = [line["response"]["body"] for line in lines_of(yard.openai, each.output_file_id)]
        assert spans(replies) == spans(yard.post("/v1/entities", **body) for body in bodies)


@pytest.mark.parametrize(
    ("path", "body", "kept_here"),
    [
        ("/v1/responses", {"input": "Hi"}, {"top_logprobs": 1}),
        ("/v1/messages", {"messages": HELLO}, {"output_format": JSON_FORMAT}),
    ],
)
def test_a_worker_answers_other_dialects(path, body, kept_here, yard, work, name):
    body = {"model": "bot", "max_tokens": 8, "temperature": 0} | body
    id = submit(yard.openai, [body, body | kept_here], path, workers="only")

    with work():
        batch = ended(yard.openai, id)

    reply, _ = (line["response"]["body"] for line in lines_of(yard.openai, batch.output_file_id))
    direct = yard.post(path, **body)
    assert [attempt.outcome for attempt in attempts(yard, id, name)] == ["success"]
    assert reply["usage"] == direct["usage"]
    assert (
        reply.get("output", [reply])[0]["content"] == direct.get("output", [direct])[0]["content"]
    )
