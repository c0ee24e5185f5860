"""Reads and validates a suite's file, and plans how to run each case."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from modelyard.checks import registry
from modelyard.client.api import Client
from modelyard.client.prompt_files import read_prompts
from modelyard.client.specs import load_spec, resolve_eval_paths
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import read_toml
from modelyard.core.names import name_for
from modelyard.core.record_files import invalid
from modelyard.core.validation import parse
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.launch import Launch
from modelyard.schemas.regression import Baseline
from modelyard.schemas.spec import Spec
from modelyard.schemas.suites import Case, Suite
from modelyard.schemas.tasks import CUSTOM, GENERATING
from modelyard.storage.artifacts import ArtifactStore
from modelyard.targets import TARGETS

KEY_VARIABLE = "CASE_API_KEY"  # It passes the endpoint's API key to the case's process.


class Plan(BaseModel):
    """The input to one case's process. Its paths are absolute."""

    case: Case
    spec: Spec | None = None
    release: str = ""
    inputs: Inputs | None = None  # Set, with `launch`, for a release whose artifact is local.
    launch: Launch | None = None
    baseline: Baseline | None = None
    baseline_folder: Path | None = None  # Where the baseline's artifact is kept, or is to be.
    is_accepting: bool = False


def read_suite(file: Path) -> Suite:
    """Read a suite. Its paths are relative to its own folder."""
    table, folder = read_toml(file), file.absolute().parent
    if isinstance(cases := table.get("case"), list):
        table["case"] = [_parse_case(each, number, folder) for number, each in enumerate(cases, 1)]
    elif "case" in table:
        raise ModelyardError(Code.INVALID_SPEC, f"{file} has [case].", "Write [[case]] above each.")
    return parse(Suite, {"name": name_for(file.stem)} | table)


def require_files(case: Case) -> None:
    """Raise if a file is missing. Call this after the setup commands, which may create them."""
    named = case.onnx, case.inputs, case.fidelity and case.fidelity.reference
    for file in (*named, *(check.file for check in (case.golden, case.accuracy) if check)):
        if file and not Path(file).exists():  # A dataset may be a folder of images.
            raise invalid(
                f"There is no file at {file}.", "Paths are relative to the suite's folder."
            )


def plan_for(case: Case, folder: Path) -> Plan:
    if not (source := case.source or case.url):
        return Plan(case=case)
    if case.key_variable and case.key_variable not in os.environ:
        raise ModelyardError(
            Code.INVALID_SETTINGS,
            f"The variable {case.key_variable} is not set.",
            "Set it to the key.",
        )
    outside = {"outside": {"model": case.model}} if case.url else {}
    return Plan(case=case, spec=load_spec(case.spec | {"source": source} | outside, folder=folder))


def plan_for_release(case: Case, client: Client, store: ArtifactStore) -> Plan:
    """Plan to start a dedicated replica if possible, and otherwise to call the release's server."""
    release = client.show(case.release or "")
    spec = Spec.model_validate(release.spec)
    if release.task in (*CUSTOM, None):
        message = f"{release.id} is neither a generative model nor an encoder."
        hint = "Name the models that a flow calls; for an ONNX file, use `onnx`."
        raise ModelyardError(Code.UNSUPPORTED, message, hint)
    is_stored_here = release.artifact and store.manifest(release.artifact.digest)
    is_runnable = is_stored_here and spec.generation.best_of == 1
    planned = client.launch_plan(release.id) if is_runnable else None
    if planned and (not planned.launch.gpus or TARGETS[planned.target].shares_filesystem):
        return Plan(
            case=case, spec=spec, release=release.id, inputs=planned.inputs, launch=planned.launch
        )
    if release.task not in GENERATING:
        message = f"The artifact of {release.id} is not on this machine."
        raise ModelyardError(
            Code.UNSUPPORTED, message, "Run the suite beside its server, or name its source."
        )
    original = (spec.original or spec.source) if release.artifact else None
    served = Spec.model_validate(
        {"source": f"{client.url}/v1", "outside": {"model": release.id}, "original": original}
    )
    return Plan(case=case, spec=served, release=release.id)


def _parse_case(table: Any, number: int, folder: Path) -> Case:
    try:
        case = parse(Case, _resolve_files(table, folder) if isinstance(table, dict) else table)
        registry.validate_case(case)
        # These two keys may name files that the setup commands have yet to create.
        keys = {k: v for k, v in case.spec.items() if k not in ("checks", "generation")}
        parse(Spec, {"source": "any"} | keys)
    except ModelyardError as error:
        name = table.get("name", number) if isinstance(table, dict) else number
        message = f"In the case {name!s:.100}: {error.message}"
        raise ModelyardError(error.code, message, error.hint) from None
    return case


def _resolve_files(case: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make the case's paths absolute, and read its file of prompts."""
    fidelity = case.get("fidelity")
    paths = [(case, "onnx"), (case, "inputs"), (fidelity, "reference")]
    paths += [(case.get(check), "file") for check in ("golden", "accuracy")]
    for table, key in paths:
        if isinstance(table, dict) and isinstance(table.get(key), str):
            table[key] = str(folder / Path(table[key]).expanduser())
    if isinstance(case.get("eval"), dict):
        case["eval"] = resolve_eval_paths(case["eval"], folder)
    if isinstance(fidelity, dict) and isinstance(fidelity.get("prompts"), str):
        fidelity["prompts"] = read_prompts(folder / fidelity["prompts"])
    return case
