"""Several servers on one PostgreSQL database and one bucket."""

import signal
from collections import Counter

import openai
import pytest

from tests.support.batches import chats, ended, lines_of, submit
from tests.support.servers import UNCHECKED, eventually, running, spawned
from tests.support.services import as_env
from tests.support.traffic import asking


def test_the_leader_killed_in_mid_release_is_succeeded_and_the_release_finishes_once(
    shared, tiny, tmp_path
):
    env = as_env(shared | {"lease_seconds": 5, "access_log": False})
    with (
        spawned(tmp_path / "first", env=env) as (leader, first),
        spawned(tmp_path / "second", env=env) as (_, second),
    ):
        second.client.release(tiny(), name="a", checks=UNCHECKED)
        with asking(first.url, "a") as by_first, asking(second.url, "a") as by_second:
            keys = {"quant": "f16", "engine": "llamacpp", "checks": UNCHECKED | {"fidelity": {}}}
            new = second.client.release(tiny(), name="a", wait=False, **keys).id
            eventually(lambda: "verify" in {line.stage for line in second.client.logs(new)})
            eventually(lambda: by_first["a:v1"] and by_second["a:v1"])
            leader.kill()
            release = second.client.wait(new)
            eventually(lambda: by_second[new])
        starts = Counter(line.stage for line in second.client.logs(new) if line.text == "Started.")

    assert (release.status, release.live) == ("deployed", True)
    assert [event.status for event in release.history] == ["pending", "deployed", "deployed"]
    assert {stage: count for stage, count in starts.items() if count > 1} == {"verify": 2}
    assert set(by_second) == {"a:v1", new}


@pytest.mark.slow
def test_a_leader_that_froze_and_woke_gives_way(shared, tiny, tmp_path, fake):
    env = as_env(shared | {"lease_seconds": 2, "access_log": False, "llama_server": fake.program})
    fake.behave(start_delay=2)
    with (
        spawned(tmp_path / "first", env=env) as (leader, first),
        spawned(tmp_path / "second", env=env) as (_, second),
    ):
        first.client.release(tiny(), name="a", checks=UNCHECKED, wait=False)
        eventually(lambda: fake.events("starts"))
        leader.send_signal(signal.SIGSTOP)
        try:
            release = second.client.wait("a:v1")
        finally:
            leader.send_signal(signal.SIGCONT)

        assert eventually(lambda: first.client.show("a:v1") == release)
        assert first.served_by("a") == second.served_by("a") == release.id
        assert first.client.show("a:v1").history == release.history


@pytest.mark.slow
def test_keys_votes_and_batches_are_the_same_through_either_server(shared, tiny, tmp_path):
    with running(tmp_path / "a", **shared) as one, running(tmp_path / "b", **shared) as other:
        better, worse = other.client.variants(tiny(), "a", 2)
        other.client.promote(better)
        key = one.client.create_key("app").key
        assert eventually(lambda: other.http.get("/v1/models", headers=bearer(key)).is_success)
        one.client.revoke_key("app")
        eventually(lambda: not other.http.get("/v1/models", headers=bearer(key)).is_success)
        with pytest.raises(openai.AuthenticationError):
            other.openai_for(key).models.list()

        one.client.prefer(better, worse, 3)
        other.client.prefer(better, worse, 3)
        assert one.client.arena.board("a").votes == 6

        batch = ended(one.openai, submit(other.openai, chats("a", 70)))
        lines = lines_of(other.openai, batch.output_file_id)
        assert [line["custom_id"] for line in lines] == [f"r{n}" for n in range(70)]
        for page in ("models", "models/a", f"releases/{better}", "batches", "workers", "arena/a"):
            assert other.http.get(f"/ui/{page}").status_code == 200, page


def bearer(key):
    return {"Authorization": f"Bearer {key}"}
