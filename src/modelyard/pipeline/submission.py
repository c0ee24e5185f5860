"""Submission of a spec. All possible validation happens here, before a release is created."""

import asyncio

from sqlalchemy.orm import Session

from modelyard.checks import registry
from modelyard.checks.base import Skip, unmeasurable_limit
from modelyard.core.digest import digest_of
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.lanes import run_in_lane
from modelyard.kinds import inspect_source, kind_of
from modelyard.packaging.sources import Sources
from modelyard.pipeline import promotion, records, swaps, transitions
from modelyard.pipeline.calibration import with_calibration
from modelyard.pipeline.dependencies import require_dependencies
from modelyard.pipeline.planning import plan_candidates
from modelyard.pipeline.services import Services
from modelyard.pipeline.stages import stage_names
from modelyard.schemas.checkpoint import Candidate, Inputs
from modelyard.schemas.checks import Checks
from modelyard.schemas.keys import Caller, Role
from modelyard.schemas.policy import Limits
from modelyard.schemas.release import Release, Submission
from modelyard.schemas.spec import Spec, expand_sweep, model_of
from modelyard.schemas.status import ACTIVE, Status
from modelyard.serving.template import ChatTemplate
from modelyard.storage.tables.releases import ModelRow, ReleaseRow


async def submit(services: Services, submission: Submission, caller: Caller) -> list[Release]:
    """Create the spec's release. A sweep's releases are created in one transaction."""
    spec, specs = submission.spec, expand_sweep(submission.spec)
    # Validate what needs no checkpoint first, since inspecting one can take minutes.
    for template in filter(None, {each.generation.chat_template for each in specs}):
        await run_in_lane("template", ChatTemplate(template, {}).validate)
    policy = await services.database.read(lambda s: records.policy_of(s, model_of(spec)))
    checks = registry.apply_policy(spec.checks, policy.checks)

    shares_filesystem = services.environment.shares_filesystem
    sources = Sources(services.store, submission.uploads, caller.is_admin, shares_filesystem)
    inputs = await run_in_lane(
        ("inspect", spec.source), inspect_source, spec, sources, services.settings
    )
    _validate_check_keys(spec, inputs, caller)
    require_role(spec, policy.checks, caller)
    for name in (check.name for check in registry.release_checks()):
        if check := registry.find(name, inputs.task):
            config, catalog = check.config_in(checks), services.catalog
            await check.validate_references(config, inputs, catalog, services.settings)

    inputs = await asyncio.to_thread(
        with_calibration, spec, checks.fidelity, inputs, services.environment
    )
    plan = await asyncio.to_thread(_plan, services, specs[0], inputs)  # A sweep shares one.

    def create_all(session: Session) -> list[Release]:
        rows = [_find_or_create(session, each, inputs, plan, caller) for each in specs]
        # A release that already existed was submitted with other warnings.
        warnings = {"source_warnings": inputs.warnings}
        return [records.to_release(row).model_copy(update=warnings) for row in rows]

    return await services.database.write(create_all)


def effective_checks(session: Session, spec: Spec, inputs: Inputs) -> Checks:
    """Return the spec's checks under its model's current policy. Raise if one cannot be met."""
    return apply_limits(records.policy_of(session, model_of(spec)).checks, spec, inputs)


def apply_limits(limits: Limits, spec: Spec, inputs: Inputs) -> Checks:
    for each in registry.release_checks():
        name, limit = each.name, each.limit_in(limits)
        check = kind_of(inputs).release_checks.get(name) or registry.find(name, inputs.task)
        if not check and limit != each.limit_in(Limits()):
            raise unmeasurable_limit(name, inputs.task)
        if check and not isinstance(check, Skip):
            check.validate(check.config_in(spec.checks), limit, spec, inputs)
    return registry.apply_policy(spec.checks, limits)


def fingerprint_of(spec: Spec, checks: Checks, inputs: Inputs) -> str:
    """Return a digest that detects a repeated spec. Defaults are omitted, to keep it stable."""
    requested = spec.model_dump(exclude_defaults=True, exclude={"name", "checks", "swap"})
    limits = checks.model_dump(exclude_defaults=True)
    return digest_of(model_of(spec), requested, limits, [part.content for part in inputs.parts])


def _plan(services: Services, spec: Spec, inputs: Inputs) -> list[Candidate] | ModelyardError:
    """Return the error instead of raising it, since it is no matter if the release exists."""
    if kind_of(inputs).fixed_launch(spec):
        return []
    try:
        return plan_candidates(services.database, spec, inputs, services.replica_manager)
    except ModelyardError as error:
        return error


def _find_or_create(
    session: Session,
    spec: Spec,
    inputs: Inputs,
    plan: list[Candidate] | ModelyardError,
    caller: Caller,
) -> ReleaseRow:
    kind, model = kind_of(inputs), model_of(spec)
    kind.validate(spec, caller)
    promotion.require_same_task(session, spec, inputs.task)
    checks = effective_checks(session, spec, inputs)
    fingerprint = fingerprint_of(spec, checks, inputs)
    same = records.select_releases().where(
        ReleaseRow.fingerprint == fingerprint, ReleaseRow.status.in_(ACTIVE)
    )
    existing = session.scalar(same.order_by(ReleaseRow.id.desc()).limit(1))
    if existing and _is_read_alike(existing.inputs, inputs):
        return existing

    require_dependencies(session, spec)
    swaps.require_allowed(session, spec)
    if isinstance(plan, ModelyardError):
        raise plan
    if not session.get(ModelRow, model):
        session.add(ModelRow(name=model))
    row = ReleaseRow(
        model=model,
        version=records.newest_version(session, model) + 1,
        status=Status.PENDING,
        spec=spec,
        checks=checks,
        inputs=inputs,
        fingerprint=fingerprint,
        candidates=plan,
        launch=kind.fixed_launch(spec),
        created_by=caller.name,
    )
    transitions.set_stages(row, stage_names(spec, inputs, checks))
    transitions.add_history(row, "Submitted.", caller.name)
    session.add(row)
    session.flush()
    return row


def _is_read_alike(stored: Inputs, new: Inputs) -> bool:
    """Return False if an earlier version read the checkpoint's configs differently."""
    return stored.task == new.task and (
        not (stored.encoding and new.encoding) or stored.encoding.reads_like(new.encoding)
    )


def _validate_check_keys(spec: Spec, inputs: Inputs, caller: Caller) -> None:
    """Refuse a check's key that does not apply to the task, so that no limit is ignored."""
    for name, table in spec.checks.model_dump(exclude_defaults=True).items():
        check = registry.find(name, inputs.task)
        for key in table:
            if key != "enabled" and (not check or key in check.unused_keys):
                raise kind_of(inputs).unused_key(f"checks.{name}.{key}")
        if check and check.needs_admin(check.config_in(spec.checks)):
            caller.require(Role.ADMIN)


def require_role(spec: Spec, limits: Limits, caller: Caller) -> None:
    if spec.change_task:
        caller.require(Role.ADMIN)
    for check in registry.release_checks():
        if not caller.is_admin and check.policy_needs_admin(check.limit_in(limits), spec):
            message = f"The spec would choose what the policy's {check.title} limit is measured on."
            hint = f"An admin can submit it, or add that to the policy's checks.{check.name}."
            raise ModelyardError(Code.FORBIDDEN, message, hint)
