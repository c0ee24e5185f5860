"""Detokenization, and constrained decoding against a JSON schema or a grammar."""

import json
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from modelyard.engines.grammars import cannot_enforce_grammar
from modelyard.schemas.artifact import PROMPTING, TOKENIZER, Prompting
from modelyard.schemas.generation import Options


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        self.size = size
        prompting = Prompting.model_validate_json((folder / PROMPTING).read_bytes())
        self.end_tokens = prompting.end_tokens
        text = (folder / TOKENIZER).read_text(encoding="utf-8")
        added = json.loads(text).get("added_tokens") or []
        self._added = {t["id"]: b"" if t["special"] else t["content"].encode() for t in added}
        n_vocab = max(size, *(id + 1 for id in self._added), 0)
        self._tokenizer = LLTokenizer(text, n_vocab=n_vocab, eos_token=self.end_tokens or None)

    def piece(self, id: int) -> bytes:
        """Return a token's bytes, which may end mid-character. A special token has none."""
        return self._added[id] if id in self._added else self._tokenizer.decode_bytes([id])

    def compile_grammar(self, options: Options) -> "Grammar":
        """Compile the options' constraint: a grammar in Lark, or else a JSON schema."""
        if options.grammar:
            source = LLMatcher.grammar_from_lark(str(options.grammar.source))
        else:
            source = LLMatcher.grammar_from_json_schema(json.dumps(options.schema))
        grammar = Grammar(LLMatcher(self._tokenizer, source, log_level=0), self.size)
        grammar.token_mask()  # This rejects an unsupported constraint before generation starts.
        return grammar


class Grammar:
    """The state of constrained decoding for one sequence."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher, self._size = matcher, size

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._size)

    def token_mask(self) -> NDArray[np.bool_]:
        """Return which tokens may come next. Raise UNSUPPORTED if the matcher has failed."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise cannot_enforce_grammar(self._matcher.get_error().partition("\n")[0])
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def accept_token(self, id: int) -> None:
        self._matcher.consume_token(id)
