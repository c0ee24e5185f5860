"""The OpenVINO engine: our own continuous batching server, on OpenVINO's paged attention.

The gateway imports only this module and `support`. The other modules run in the replica.
"""

import os
from importlib import metadata
from pathlib import Path

from modelyard.core.errors import Code, ModelyardError
from modelyard.engines.base import Engine, as_arguments, python_probe
from modelyard.engines.connection import ReplicaConnection
from modelyard.engines.decoding.client import DecodingReplica
from modelyard.engines.openvino import support
from modelyard.engines.planning import LaunchRequest
from modelyard.packaging.gguf.header import Header
from modelyard.schemas.launch import Command, Launch, Opener, ResourceOverrides

# Slots share one paged KV cache, so an unused slot costs almost nothing.
_DEFAULT_SLOTS = 16
_REVISION = 1  # Increment this whenever our server's speed or outputs change.


class OpenVino(Engine):
    name, formats = "openvino", ("gguf",)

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
        return super().plan(request)

    def launches(
        self, planned: Launch, weights: Opener, overrides: ResourceOverrides
    ) -> list[Launch]:
        with weights() as stream:
            support.require_readable(stream, planned.weights)
            size = stream.seek(0, os.SEEK_END)
        sizes = {
            "slots": overrides.slots or max(planned.slots, _DEFAULT_SLOTS),
            "cache_tokens": planned.context * planned.slots,
            # The weights are in memory twice: as loaded, and repacked for the CPU's kernels.
            "memory_bytes": planned.memory_bytes + size,
        }
        return [planned.model_copy(update=sizes | {"tuning": t}) for t in support.tunings()]

    def command(self, launch: Launch, folder: Path) -> Command:
        flags = {
            "--model": folder / launch.weights,
            "--host": "{host}",
            "--port": "{port}",
            "--context": launch.context,
            "--cache-tokens": launch.cache_tokens,
            "--threads": self.environment.cores,
        } | ({"--tuning": launch.tuning} if launch.tuning else {})
        argv = [self.environment.python, "-P", "-m", __name__, *as_arguments(flags)]
        return Command(argv=argv, env={"REPLICA_KEY": "{key}"})

    def connect(
        self, launch: Launch, connection: ReplicaConnection, folder: Path
    ) -> DecodingReplica:
        return DecodingReplica(connection)
