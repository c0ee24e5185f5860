import openai
import pytest
from sqlalchemy.orm import Session

from modelyard import ModelyardError, Spec
from modelyard.pipeline.transitions import change_status
from modelyard.schemas.status import TRANSITIONS, Status
from modelyard.storage.tables.releases import ReleaseRow
from tests.support.checkpoints import edit_json
from tests.support.servers import (
    UNCHECKED,
    BriefClient,
    engines_of,
    eventually,
    processes_naming,
    running,
    statuses,
)


@pytest.fixture
def release(yard, tiny, name):
    return lambda note="", **keys: yard.client.release(tiny(), name=name, note=note, **keys)


@pytest.mark.parametrize("old", Status)
@pytest.mark.parametrize("new", Status)
def test_a_status_changes_only_as_the_table_allows_and_leaves_a_record(old, new):
    row = ReleaseRow(model="m", version=1, status=old, run=0, spec=Spec(source="a/b"))
    Session().add(row)

    if new in TRANSITIONS[old]:
        change_status(row, new, "A reason.", "someone")
        assert [(event.status, event.reason, event.by) for event in row.history] == [
            (new, "A reason.", "someone")
        ]
    else:
        with pytest.raises(ModelyardError, match="cannot become"):
            change_status(row, new, "A reason.")
        assert (row.status, row.history) == (old, [])


def test_rollback_goes_back_through_what_was_live(yard, release, name):
    first, second, third = release("a"), release("b"), release("c")

    assert yard.served_by(name) == third.id
    assert yard.client.rollback(name).id == yard.served_by(name) == second.id
    assert yard.client.rollback(name).id == yard.served_by(name) == first.id
    *_, promoted, _, back = yard.client.show(first.id).history
    assert [promoted.reason, back.reason] == [
        "Promoted, having passed fidelity.",
        f"Made live again by a rollback, in place of {second.id}.",
    ]
    with pytest.raises(ModelyardError, match="no earlier live release"):
        yard.client.rollback(name)
    assert yard.client.promote(third.id).live
    assert [r.id for r in yard.client.releases(name) if r.live] == [third.id]


def test_rollback_passes_over_what_was_torn_down_and_asks_for_what_is_inactive(yard, release, name):
    first, second, _ = release("a"), release("b"), release("c")
    yard.client.teardown(second.id)
    yard.client.deactivate(first.id)

    with pytest.raises(ModelyardError, match=f"redeploy {first.id}"):
        yard.client.rollback(name)
    yard.client.wait(yard.client.redeploy(first.id).id)
    assert yard.client.rollback(name).id == first.id


def test_under_manual_promotion_a_release_answers_only_by_its_version(yard, release, name):
    yard.client.set_policy(name, promotion="manual")

    waiting = release()

    assert (waiting.status, waiting.live, statuses(waiting)["promote"]) == (
        "deployed",
        False,
        "skipped",
    )
    assert yard.served_by(waiting.id) == waiting.id
    with pytest.raises(openai.NotFoundError, match="no live release"):
        yard.ask(name)
    yard.client.promote(waiting.id)
    assert yard.served_by(name) == waiting.id


def test_a_redeployed_release_never_replaces_a_newer_one(yard, release, name):
    older, newer = release("a"), release("b")

    assert yard.client.deactivate(older.id).status == "inactive"
    with pytest.raises(openai.NotFoundError):
        yard.ask(older.id)
    back = yard.client.wait(yard.client.redeploy(older.id).id)

    assert (back.status, back.live, yard.served_by(name)) == ("deployed", False, newer.id)


def test_the_policy_binds_new_releases_and_those_that_come_back(yard, release, name):
    early = release()
    yard.client.deactivate(early.id)
    yard.client.set_policy(name, checks={"fidelity": {"max_kl": 1e-9}})

    with pytest.raises(ModelyardError, match="policy requires"):
        release(checks=UNCHECKED)
    failed = yard.client.wait(yard.client.redeploy(early.id).id)
    assert failed.status == "failed"
    assert "policy" in failed.error.hint
    assert "--max-kl" not in failed.error.hint
    with pytest.raises(ModelyardError, match="has not passed"):
        yard.client.promote(early.id)

    assert (
        yard.client.set_policy(
            name, checks={"fidelity": {"max_kl": None}}
        ).policy.checks.fidelity.max_kl
        is None
    )
    assert yard.client.wait(yard.client.retry(early.id).id).live


def test_a_cancel_ends_the_job_and_the_replica_and_a_retry_keeps_finished_stages(
    yard, checkpoint, name
):
    edit_json(checkpoint / "config.json", rms_norm_eps=3e-6)
    id = yard.client.release(checkpoint, name=name, wait=False).id
    work = yard.home / "artifacts" / "work"
    eventually(lambda: set(processes_naming(work)) & set(processes_naming("/score-")))

    cancelled = yard.client.cancel(id)

    assert (cancelled.status, statuses(cancelled)["verify"]) == ("cancelled", "cancelled")
    assert eventually(lambda: not processes_naming(work) and not yard.engines(cancelled))
    retried = yard.client.wait(yard.client.retry(id).id)
    assert (retried.status, retried.stages[:3]) == ("deployed", cancelled.stages[:3])
    with pytest.raises(ModelyardError, match="no stage left to cancel"):
        yard.client.cancel(id)


def test_a_replica_stays_while_any_release_needs_it_and_gc_takes_only_the_unneeded(
    tiny, fake, tmp_path
):
    with running(tmp_path / "home", llama_server=fake.program) as yard:
        a, b = (yard.client.release(tiny(), name=name, checks=UNCHECKED) for name in "ab")
        yard.client.teardown(a.id)
        assert yard.served_by("b") == b.id
        assert len(fake.events("starts")) == 1

        yard.client.deactivate(b.id)
        assert eventually(lambda: not engines_of(fake.folder))
        assert yard.client.gc().artifacts == []

        yard.client.teardown(b.id)
        assert (
            yard.client.gc(dry_run=True).artifacts
            == yard.client.gc().artifacts
            == [b.artifact.digest]
        )
        assert list((yard.home / "artifacts" / "sha256").iterdir()) == []
        assert yard.client.logs(b.id)


def test_a_retry_makes_again_an_artifact_that_gc_took(tiny, fake, tmp_path):
    checks = {"fidelity": {"enabled": False}}
    fake.behave(die_after=3)
    with running(tmp_path / "home", llama_server=fake.program) as yard:
        failed = yard.client.release(tiny(), checks=checks)
        assert "A request failed" in failed.error.message
        assert yard.client.gc().artifacts == [failed.artifact.digest]
        fake.behave()

        retried = yard.client.wait(yard.client.retry(failed.id).id)

    assert (retried.status, retried.artifact) == ("deployed", failed.artifact)


def test_a_submitter_is_recorded_and_may_stop_only_its_own_releases(yard, release, tiny, name):
    submitter = BriefClient(yard.url, yard.client.create_key(name, "submitter").key)
    theirs = release(checks={"stress": {"max_latency": 1e-6}})
    own = submitter.release(tiny(), name=name, checks={"stress": {"max_latency": 2e-6}})

    assert (own.created_by, theirs.created_by) == (name, "admin")
    assert submitter.wait(submitter.retry(own.id).id).history[-2].by == name
    with pytest.raises(ModelyardError, match="needs admin"):
        submitter.retry(theirs.id)
