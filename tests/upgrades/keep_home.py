"""Adds a small home made by this version to this folder."""

import json
import os
import shutil
import sqlite3
import tarfile
from contextlib import closing
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import checkpoints, encoders
from tests.support.batches import chats, ended, submit
from tests.support.servers import HELLO, UNCHECKED, running

FILES = {
    "spec.toml": """\
source = "checkpoint"
name = "chat"
context = 256
note = "Grüße"

[generation]
temperature = 0.7
max_tokens = 8
system_prompt = "Be brief."

[checks]
fidelity = { max_kl = 0.04 }
stress = { max_latency = 60 }
safety = { prompts = ["Hello!", "Go away."] }
profile = { seconds = 1 }
""",
    "suite.toml": '[[case]]\nname = "a"\nrelease = "chat:v1"\ngolden = { file = "prompts.txt" }\n',
    "prompts.txt": "Hello!\n",
}
FLOW = """\
async def flow(request, models):
    return (await models.classify("labels", [request["text"]]))[0]
"""
PATHS = "releases releases/chat:v1/logs models keys arena/boards/chat arena/votes arena/remarks"
PATHS += " regression/runs regression/schedules arena/captures evals/1 workers"
CASES = "prompt,expected,tags\nHello!,e,short\nSay more.,zebra,long\n"
FAR_OFF = "2126-01-01 00:00:00"


def fill(yard, folder):
    client, source = yard.client, checkpoints.write("llama", folder / "checkpoint")
    assert yard.run("release", "-f", folder / "spec.toml").returncode == 0
    canary, inactive = client.variants(source, "chat", 2)
    client.promote(canary, share=10)
    client.deactivate(inactive)
    client.release(source, name="chat", checks=UNCHECKED | {"stress": {"max_latency": 1e-6}})
    client.set_policy("chat", promotion="arena")
    client.release(encoders.write(folder / "labels"), name="labels", checks=UNCHECKED)
    (folder / "flow.py").write_text(FLOW)
    client.release(folder / "flow.py", flow={"models": ["labels"]}, checks=UNCHECKED)
    client.create_key("app", models=["chat"], requests_per_minute=60)
    client.sign_in_link()
    for winner in ("left", "right", "tie"):
        client.arena.vote(client.arena.battle("chat", HELLO, user="ada").id, winner)
    client.arena.feedback(yard.ask("chat").id, thumb="up", comment="Clear.", outcomes={"won": 1})
    add_evals_and_captures(yard, source, folder / "cases.csv")
    assert yard.run("regress", folder / "suite.toml", "--accept").returncode == 0
    client.regression.schedule("suite", str(folder / "suite.toml"), "0 3 * * *")
    return ended(yard.openai, submit(yard.openai, chats("chat", 3)))


def add_evals_and_captures(yard, source, cases):
    cases.write_text(CASES)
    limits = {"eval": {"file": str(cases), "max_tokens": 4}}
    yard.client.set_policy("graded", checks=limits, capture={"share": 1})
    checks = {name: table for name, table in UNCHECKED.items() if name != "sanity"} | {"sanity": {}}
    for note in ("first", "second"):
        assert yard.client.release(source, name="graded", note=note, checks=checks).live
    yard.client.evals.run("graded:v1", cases, against="graded:v2", max_tokens=4)
    reply = yard.ask("graded", user="ada")
    yard.client.arena.feedback(reply.id, thumb="down", outcomes={"solved": False, "minutes": 1})


def content_of(response):
    is_json = response.headers["content-type"] == "application/json"
    return response.raise_for_status().json() if is_json else response.raise_for_status().text


def keep_from_falling_due(home):
    with closing(sqlite3.connect(home / "modelyard.db")) as database, database:
        database.execute("UPDATE files SET expires_at = ?", [FAR_OFF])
        later = "json_set(schedule, '$.next_at', ?)"
        database.execute(f"UPDATE schedules SET schedule = {later}", [FAR_OFF + "Z"])


def anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def main():
    (kept := Path(__file__).with_name(metadata.version("modelyard"))).mkdir()
    with TemporaryDirectory() as scratch:
        folder, os.environ["MODELYARD_HOME"] = Path(scratch), scratch
        for name, text in FILES.items():
            (folder / name).write_text(text, encoding="utf-8")
        with running(folder / "home", access_log=False) as yard:
            batch = fill(yard, folder)
            results = yard.client.show("graded").checks["eval"].details["results"]
        keep_from_falling_due(folder / "home")
        paths = [f"/api/{path}" for path in (*PATHS.split(), f"batches/{batch.id}/units")]
        paths += [f"/api/eval-results/{results}"]
        paths += ["/v1/batches", "/v1/files", f"/v1/files/{batch.output_file_id}/content"]
        with running(folder / "home", access_log=False) as yard:
            answers = {path: content_of(yard.http.get(path)) for path in paths}
            assert yard.run("backup", folder / "backup").returncode == 0
        (kept / "answers.json").write_text(json.dumps(answers) + "\n")
        for name in (*FILES, "suite.baselines.json"):
            shutil.copy(folder / name, kept)
        with tarfile.open(kept / "home.tar.xz", "w:xz") as archive:
            archive.add(folder / "backup", ".", filter=anonymous)


if __name__ == "__main__":
    main()
