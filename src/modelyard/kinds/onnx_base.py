"""What the kinds that run on ONNX Runtime share."""

import asyncio
from abc import ABC
from functools import partial
from typing import ClassVar

from modelyard.kinds.base import ModelKind
from modelyard.schemas.launch import Launch
from modelyard.schemas.spec import Spec
from modelyard.serving.encoder import EncoderEndpoint
from modelyard.serving.endpoint import Endpoint
from modelyard.serving.image_classifier import ImageClassifierEndpoint
from modelyard.serving.replica_manager import ReplicaManager
from modelyard.serving.router import Router
from modelyard.serving.tensors import TensorEndpoint


class OnnxKind(ModelKind, ABC):
    endpoint_type: ClassVar[type[EncoderEndpoint | ImageClassifierEndpoint | TensorEndpoint]]

    async def open(
        self,
        release: str,
        spec: Spec,
        launch: Launch,
        replica_manager: ReplicaManager,
        router: Router | None,
    ) -> Endpoint:
        folder = await replica_manager.metadata_folder(launch.artifact)
        pool = partial(replica_manager.pool, launch)
        return await asyncio.to_thread(self.endpoint_type, launch, pool, folder)
