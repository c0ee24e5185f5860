"""Encoder tokenization and entity extraction. No model is needed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.schemas.encoding import Encoding
from modelyard.serving.entities import extract_entities
from modelyard.serving.rows import EncoderTokenizer, WindowedText
from tests.support.checkpoints import BOS


@pytest.fixture(scope="module")
def rows(tiny):
    return EncoderTokenizer(tiny(), Encoding(task="entities", max_tokens=32), context=32)


@given(st.text(min_size=1, max_size=400))
def test_windows_fit_and_each_token_is_owned_by_exactly_one(rows, text):
    split = rows.split(text)

    owned = [id for window in split.windows for id in window.row.ids[window.owned]]

    assert owned == rows.tokenizer.encode(text, add_special_tokens=False).ids
    assert len(split.offsets) == len(owned)
    assert all(len(w.row.ids) <= 32 and w.row.ids[0] == BOS for w in split.windows)


def test_the_longer_text_of_a_pair_is_truncated(rows):
    whole, truncated = rows.pair("Why?", "a b"), rows.pair("Why?", "a b " * 99)

    assert (whole.is_truncated, truncated.is_truncated, len(truncated.row.ids)) == (False, True, 32)
    assert truncated.row.ids[: len(whole.row.ids)] == whole.row.ids


@pytest.mark.parametrize(
    ("tags", "found"),
    [
        (["B-X", "I-X", "B-X"], ["a b", "c"]),
        (["I-X", "I-Y", "O"], ["a", "b"]),
        (["B-X", "E-X", "I-X"], ["a b", "c"]),
        (["X", "X", "O"], ["a b"]),
    ],
)
def test_each_tagging_scheme_is_decoded(tags, found):
    split = WindowedText([], offsets=[(0, 1), (1, 3), (3, 5)], words=[0, 1, 2])

    assert [entity["text"] for entity in extract_entities("a b c", split, np.eye(3), tags)] == found
