"""Loading a spec on the client, where the user's paths can be resolved."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelyard.client.folders import as_path, locate, named_base
from modelyard.client.prompt_files import read_categorized, read_prompts
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import read_text, read_toml
from modelyard.core.validation import dotted, merged, parse
from modelyard.schemas.evals import digest_in
from modelyard.schemas.spec import Spec, expand_sweep

SOURCE_KEYS = ("source", "original", "base", "draft_model")


def load_spec(
    keys: Mapping[str, Any], file: Path | None = None, *, folder: Path | None = None
) -> Spec:
    """Merge `keys` over `file`. Paths are relative to `folder` and to the file, respectively."""
    from_file = _resolve_paths(read_toml(file), file.absolute().parent) if file else {}
    table = merged(from_file, _resolve_paths(keys, folder or Path.cwd()))
    if "source" not in table and not set(table) - set(Spec.model_fields):
        raise ModelyardError(
            Code.INVALID_SPEC, "No source was given.", "Name a hub id, a folder or a GGUF file."
        )
    spec = parse(Spec, table)
    expand_sweep(spec)  # This validates the sweep's values too.
    for name in [getattr(spec, key) for key in SOURCE_KEYS]:
        if name and Path(name).is_absolute():
            located = locate(Path(name), spec.quant if name == spec.source else None)
            if not spec.base and (base := _local_base(named_base(located), located.folder)):
                spec = spec.model_copy(update={"base": base})
    return spec


def _resolve_paths(keys: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the keys with absolute paths, and with prompt and template files read in."""
    table = copy.deepcopy(dict(keys))
    for key in SOURCE_KEYS:
        if isinstance(value := table.get(key), str | Path) and (name := str(value)):
            path = as_path(name, folder) or (folder / name if isinstance(value, Path) else None)
            table[key] = str(path.resolve() if path.is_dir() else path) if path else name
    checks = table.get("checks")
    for name, read in (("fidelity", read_prompts), ("safety", read_categorized)):
        check = checks.get(name) if isinstance(checks, dict) else None
        if isinstance(check, dict) and isinstance(check.get("prompts"), str | Path):
            check["prompts"] = read(folder / Path(check["prompts"]).expanduser())
    calibration = table.get("calibration")
    if isinstance(calibration, dict) and isinstance(calibration.get("prompts"), str | Path):
        calibration["prompts"] = read_prompts(folder / Path(calibration["prompts"]).expanduser())
    if isinstance(checks, dict) and isinstance(checks.get("eval"), dict):
        checks["eval"] = resolve_eval_paths(checks["eval"], folder)
    generation, sweep = table.get("generation"), table.get("sweep")
    if isinstance(generation, dict) and "chat_template" in generation:
        generation["chat_template"] = _template(generation["chat_template"], folder)
    if isinstance(sweep, dict):
        table["sweep"] = sweep = dotted(sweep)
        if isinstance(templates := sweep.get("generation.chat_template"), list):
            sweep["generation.chat_template"] = [_template(each, folder) for each in templates]
    return table


def resolve_eval_paths(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return an eval's keys with its file's path made absolute, and its function read in."""
    resolved, file, function = dict(table), table.get("file"), table.get("function")
    if isinstance(file, str | Path) and file and not digest_in(str(file)):
        resolved["file"] = str(folder / Path(file).expanduser())
    if isinstance(function, str | Path) and "def " not in str(function):
        resolved["function"] = read_text(folder / Path(function).expanduser())
    return resolved


def _template(given: Any, folder: Path) -> Any:
    """Return a chat template, reading it from a file if `given` is a path or has no braces."""
    is_file = isinstance(given, Path) or (isinstance(given, str) and given and "{" not in given)
    return read_text(folder / Path(given).expanduser()) if is_file else given


def _local_base(name: str | None, adapter: Path) -> str | None:
    """Find an adapter's base model on disk. Training scripts often record a relative path."""
    folders = (Path.cwd(), adapter.parent, adapter.parent.parent)
    paths = (as_path(name, folder) for folder in folders) if name else ()
    return next((str(path.resolve()) for path in paths if path and path.is_dir()), None)
