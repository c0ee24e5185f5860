"""Whatever people and the pipeline do, in whatever order, every status stays sound."""

from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from modelyard import ModelyardError
from modelyard.pipeline import lifecycle, promotion, records, transitions
from modelyard.pipeline.stages import rollout
from modelyard.schemas.keys import Caller
from modelyard.schemas.release import Problem
from modelyard.schemas.status import StageStatus, Status
from modelyard.storage.database import Database
from tests.support.invariants import assert_invariants
from tests.support.packaged import inspect_checkpoint
from tests.support.releases import add_release

ADMIN = Caller(name="admin", role="admin")
RELEASES = st.integers(1, 3).map("m:v{}".format)
EFFECTS = {
    "deploy": lambda _, row: transitions.mark_deployed(row, "Up."),
    "promote": rollout.clear_and_promote,
}


class Model(RuleBasedStateMachine):
    def __init__(self, database, spec, inputs):
        super().__init__()
        self.database = database
        for _ in range(3):
            self.do(lambda session: add_release(session, spec, inputs))

    def do(self, change):
        with suppress(ModelyardError):
            self.database.write_now(change)

    @rule(ref=RELEASES, count=st.sampled_from([1, 7, 8, 10]))
    def stages_pass(self, ref, count):
        def change(session):
            row = records.find(session, ref)
            for _ in range(count):
                if stage := row.next_stage:
                    EFFECTS.get(stage.name, lambda *_: None)(session, row)
                    stage.status = StageStatus.DONE
            if stage := row.next_stage:
                stage.status = StageStatus.RUNNING

        self.do(change)

    @rule(ref=RELEASES)
    def a_stage_fails(self, ref):
        def change(session):
            if (row := records.find(session, ref)).next_stage:
                row.error = Problem(code="job_failed", message="It broke.")
                promotion.withdraw(session, row, Status.FAILED, "It broke.", "pipeline")

        self.do(change)

    @rule(ref=RELEASES, action=st.sampled_from(list(lifecycle.ACTIONS)))
    def someone_acts(self, ref, action):
        self.do(
            lambda s: lifecycle.apply_action(s, records.find(s, ref), action, ADMIN, force=False)
        )

    @rule(ref=RELEASES, share=st.sampled_from([0, 10, 100]))
    def someone_promotes(self, ref, share):
        self.do(lambda s: lifecycle.promote_manually(s, records.find(s, ref), ADMIN, share))

    @rule()
    def someone_rolls_back(self):
        self.do(lambda session: promotion.rollback(session, "m", ADMIN.name))

    @rule(how=st.sampled_from(["auto", "manual", "arena"]))
    def the_policy_changes(self, how):
        self.do(lambda session: promotion.change_policy(session, "m", {"promotion": how}))

    @invariant()
    def every_status_is_sound(self):
        assert_invariants(
            self.database.read_now(lambda s: records.list_releases(s, "m", None, None, 9))
        )

    def teardown(self):
        self.database.close()


@pytest.mark.parametrize("examples", [20, pytest.param(300, marks=pytest.mark.soak)])
def test_no_order_of_events_gives_an_unsound_status(examples, tiny, tmp_path):
    spec, inputs = inspect_checkpoint(tiny(), tmp_path, name="m")
    (empty := Database(f"sqlite:///{tmp_path}/empty")).migrate()
    empty.close()

    def model():
        (tmp_path / "db").write_bytes((tmp_path / "empty").read_bytes())
        return Model(Database(f"sqlite:///{tmp_path}/db"), spec, inputs)

    run_state_machine_as_test(
        model, settings=settings(max_examples=examples, stateful_step_count=30)
    )
