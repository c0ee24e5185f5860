"""The OpenVINO engine: our own continuous batching server, on OpenVINO's paged attention.

The gateway imports only this module and `support`. The other modules run in the replica.
"""

from dataclasses import replace
from importlib import metadata
from pathlib import Path

from modelyard.core.errors import Code, ModelyardError
from modelyard.engines.base import Engine, as_arguments, python_probe
from modelyard.engines.connection import ReplicaConnection
from modelyard.engines.decoding.client import DecodingReplica
from modelyard.engines.openvino import support
from modelyard.engines.planning import LaunchRequest
from modelyard.packaging.gguf.header import Header, read_header
from modelyard.schemas.checkpoint import DRAFT_WEIGHTS
from modelyard.schemas.launch import Command, Launch, Opener, ResourceOverrides

# Slots share one paged KV cache, so an unused slot costs almost nothing.
_DEFAULT_SLOTS = 16
_REVISION = 2  # Increment this whenever our server's speed or outputs change.


class OpenVino(Engine):
    name, formats = "openvino", ("gguf",)
    yields_cpu = True

    def version(self) -> str:
        return f"openvino {metadata.version('openvino')}, server {_REVISION}"

    def probe_command(self) -> list[str] | None:
        return python_probe("openvino", "openvino.Core().get_property('CPU', 'FULL_DEVICE_NAME')")

    def require_gguf(self, header: Header) -> None:
        support.require_supported(header)

    def require_quant(self, quant: str, overrides: ResourceOverrides) -> None:
        support.require_quant(quant)

    def plan(self, request: LaunchRequest) -> Launch:
        if request.overrides.gpus:
            message = "The OpenVINO engine runs only on the CPU."
            raise ModelyardError(Code.UNSUPPORTED, message, "Remove `gpus` from the spec.")
        draft = request.draft
        draft_bytes = draft.memory_bytes(request.context) if draft else 0
        speculation = {"speculative": request.speculative, "draft": DRAFT_WEIGHTS if draft else ""}
        planned = super().plan(replace(request, weights_bytes=request.weights_bytes + draft_bytes))
        return planned.model_copy(update=speculation)

    def launches(
        self, planned: Launch, weights: Opener, overrides: ResourceOverrides
    ) -> list[Launch]:
        with weights() as stream:
            header = read_header(stream, planned.weights)
        support.require_supported(header)
        sizes = {
            "slots": overrides.slots or max(planned.slots, _DEFAULT_SLOTS),
            "cache_tokens": planned.context * planned.slots,
            "memory_bytes": planned.memory_bytes + support.added_bytes(header),
        }
        return [planned.model_copy(update=sizes | {"tuning": t}) for t in support.tunings()]

    def command(self, launch: Launch, folder: Path) -> Command:
        flags: dict[str, object] = {
            "--model": folder / launch.weights,
            "--host": "{host}",
            "--port": "{port}",
            "--context": launch.context,
            "--cache-tokens": launch.cache_tokens,
            "--threads": self.environment.cores,
        }
        if launch.tuning:
            flags["--tuning"] = launch.tuning
        if launch.draft:
            flags["--draft-model"] = folder / launch.draft
        if not launch.speculative:
            flags["--speculation"] = "off"
        argv = [self.environment.python, "-P", "-m", __name__, *as_arguments(flags)]
        env = {"REPLICA_KEY": "{key}"}
        # The replica writes its weights to a temporary file, and /tmp is often in memory.
        if self.environment.shares_filesystem:
            env["TMPDIR"] = str(self.settings.home)
        return Command(argv=argv, env=env, disk_bytes=2 * launch.memory_bytes)

    def connect(
        self, launch: Launch, connection: ReplicaConnection, folder: Path
    ) -> DecodingReplica:
        return DecodingReplica(connection)
