"""The transformers engine: the fallback that runs any causal language model, at a cost in speed.

The gateway imports only this module. The others import torch, and run in jobs and replicas.
"""

import platform
import sys
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from modelyard.core.errors import Code, ModelyardError
from modelyard.engines.base import Engine, as_arguments
from modelyard.engines.connection import ReplicaConnection
from modelyard.engines.decoding.client import DecodingReplica
from modelyard.engines.planning import LaunchRequest, plan_kv_cache
from modelyard.schemas.launch import Command, Launch

_REVISION = 2  # Increment this whenever our server's speed or outputs change.
_TORCH_BYTES, _CUDA_CONTEXT_BYTES, _HOST_BYTES_BESIDE_A_GPU = 500_000_000, 10**9, 3 * 10**9
# A batch is prefilled whole. These are its activations for each token, per unit of model width.
_ACTIVATION_BYTES = 32
_APPLE_GPU = "Apple's GPU"


class Transformers(Engine):
    name, formats = "transformers", ("transformers",)

    def version(self) -> str:
        versions = (f"{name} {metadata.version(name)}" for name in ("transformers", "torch"))
        return ", ".join([*versions, f"server {_REVISION}"])

    def plan(self, request: LaunchRequest) -> Launch:
        requested, capacity = request.overrides.gpus, self.environment.capacity
        has_gpu = bool(capacity.gpus) and self._can_use_cuda()
        if (requested or 0) > has_gpu:
            why = "it uses only one" if has_gpu else "torch sees none here"
            message = f"The transformers engine cannot have the GPUs that the spec asks for: {why}."
            raise ModelyardError(Code.UNSUPPORTED, message, "Change `gpus`, or see docs/gpus.md.")
        if requested != 0 and has_gpu:
            launch = self._plan_in(min(capacity.gpus), _CUDA_CONTEXT_BYTES, request)
            placement = {
                "device": self.environment.gpu_names(1)[0],
                "gpus": 1,
                "gpu_bytes": launch.memory_bytes,
                "memory_bytes": min(_HOST_BYTES_BESIDE_A_GPU, capacity.memory // 2),
            }
            return launch.model_copy(update=placement)
        launch = self._plan_in(capacity.memory, _TORCH_BYTES, request)
        may_use_mps = requested != 0 and self.settings.gpu_gb != 0 and self._is_apple_silicon()
        return launch.model_copy(update={"device": _APPLE_GPU}) if may_use_mps else launch

    def command(self, launch: Launch, folder: Path) -> Command:
        flags = {
            "--model": folder / launch.weights,
            "--host": "{host}",
            "--port": "{port}",
            "--context": launch.context,
            "--threads": self.environment.cores,
            "--device": "cuda" if launch.gpus else "mps" if launch.device else "cpu",
            "--gpu-bytes": max(launch.gpu_bytes - _CUDA_CONTEXT_BYTES, 0),
        }
        argv = [self.environment.python, "-P", "-m", __name__, *as_arguments(flags)]
        return Command(argv=argv, env={"REPLICA_KEY": "{key}"})

    def connect(
        self, launch: Launch, connection: ReplicaConnection, folder: Path
    ) -> DecodingReplica:
        return DecodingReplica(connection)

    def _plan_in(self, memory: int, overhead: int, request: LaunchRequest) -> Launch:
        shape = request.shape
        scale = 2 if request.weights_bytes > 3 * shape.parameters else 1  # Sizes assume 16 bits.
        per_token = scale * (shape.cache_bytes_per_token + _ACTIVATION_BYTES * shape.width)
        shape = shape.model_copy(update={"cache_bytes_per_token": per_token})
        request = replace(request, shape=shape, weights_bytes=request.weights_bytes + overhead)
        return plan_kv_cache(self.name, request, memory)

    def _can_use_cuda(self) -> bool:
        if not self.environment.shares_filesystem:
            return True  # A pod that has a GPU runs the GPU image.
        torch = find_spec("torch")
        return bool(torch and torch.origin and any(Path(torch.origin).parent.glob("lib/*_cuda.*")))

    def _is_apple_silicon(self) -> bool:
        is_mac = sys.platform == "darwin" and platform.machine() == "arm64"
        return is_mac and self.environment.shares_filesystem
