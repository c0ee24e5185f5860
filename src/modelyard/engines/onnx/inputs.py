"""Padding and collation of an encoder's inputs."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from modelyard.schemas.encoding import UNPOOLED_TYPE, EncoderRow


def build_inputs(
    rows: Sequence[EncoderRow], pad_token: int, names: Iterable[str]
) -> dict[str, NDArray[np.int64]]:
    """Right-pad the rows into one batch, and return the model inputs listed in `names`."""
    ids = np.full((len(rows), max(len(row.ids) for row in rows)), pad_token, np.int64)
    mask, types = np.zeros_like(ids), np.zeros_like(ids)
    for index, row in enumerate(rows):
        span = index, slice(len(row.ids))
        ids[span], mask[span], types[span] = row.ids, 1, row.types
    is_pooled = types != UNPOOLED_TYPE
    inputs = {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": types * is_pooled,
        "pooling_mask": mask * is_pooled,
    }
    return {name: inputs[name] for name in names}
