"""An encoder served with dynamic batching. It takes token ids and returns base64 float32."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modelyard.core.errors import Code, ModelyardError
from modelyard.engines.batcher import DynamicBatcher, measure_cost
from modelyard.engines.onnx.inputs import build_inputs
from modelyard.engines.onnx.session import cause_of, open_session
from modelyard.schemas.encoding import ENCODING_FILE, EncoderRow, Encoding

_WARMUP_TOKENS = 16
_MAX_BATCH_TOKENS = 2048


class EncoderModel:
    def __init__(self, file: Path, threads: int) -> None:
        self._encoding = Encoding.model_validate_json((file.parent / ENCODING_FILE).read_bytes())
        self._session = open_session(file, threads, may_saturate=not self._encoding.rotates_int8)
        self._input_names = [port.name for port in self._session.get_inputs()]
        dummy = EncoderRow([self._encoding.pad_token] * _WARMUP_TOKENS, [0] * _WARMUP_TOKENS)
        cost = measure_cost(
            lambda tokens: self._forward([dummy] * (tokens // _WARMUP_TOKENS)),
            _WARMUP_TOKENS,
            16 * _WARMUP_TOKENS,
            _MAX_BATCH_TOKENS,
        )
        self._batcher = DynamicBatcher(self._forward, lambda row: len(row.ids), cost)

    async def predict(self, rows: Any, headers: Mapping[str, str]) -> list[str]:
        outputs = await self._batcher.submit([EncoderRow(*row) for row in rows])
        return [base64.b64encode(output.astype("<f4").tobytes()).decode() for output in outputs]

    def _forward(self, rows: list[EncoderRow]) -> list[NDArray[np.float32]]:
        inputs = build_inputs(rows, self._encoding.pad_token, self._input_names)
        try:
            (outputs,) = self._session.run(None, inputs)
        except Exception as error:
            message = f"The model failed on one of these texts: {cause_of(error)}."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Remove that text.") from None
        if self._encoding.task == "entities":
            return [output[: len(row.ids)] for output, row in zip(outputs, rows, strict=True)]
        return list(outputs)
