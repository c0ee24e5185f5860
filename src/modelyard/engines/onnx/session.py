"""ONNX Runtime sessions and their error messages."""

import os
from pathlib import Path
from typing import Any

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.telemetry import NO_TELEMETRY


def open_session(
    file: Path, threads: int, changed: bytes | None = None, *, may_saturate: bool = True
) -> Any:
    """Load `file`, or a `changed` graph that uses the external weights next to that file.

    Clear `may_saturate` only if the graph's 8-bit products cannot overflow 16 bits in pairs.
    """
    os.environ.update(NO_TELEMETRY)  # ONNX Runtime reads these on import.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_mem_pattern = False  # It caches a plan per shape, and shapes seldom repeat.
    # Idle threads would otherwise spin, and take the cores from the gateway and other replicas.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI, x86's fast 8-bit multiplication saturates. This affects only those processors.
    options.add_session_config_entry("session.x64quantprecision", "1" if may_saturate else "0")
    if changed:
        option = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(option, str(file.parent))
    try:
        return onnxruntime.InferenceSession(changed or file, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no common base class.
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"ONNX Runtime cannot load {file.name}: {cause_of(error).replace(str(file), 'it')}.",
            f"Export it again. External weights must be in {file.name}.data or {file.name}_data.",
        ) from None


def cause_of(error: Exception) -> str:
    """Return the informative end of an ONNX Runtime error, on one line."""
    return " ".join(str(error).rpartition(" : ")[2].split())[-300:].rstrip(".")
