"""How byte-level tokenizers split text before merging. GGUF keeps only a name for it."""

from typing import NamedTuple

from tokenizers import Regex, Tokenizer, pre_tokenizers

_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_SAMPLE = "It's  12345 camelCase/\n/ DON'T,so\n\n   a  1 (x)+=2 naïve 你好\t\n"


def _words(digits: str) -> str:
    return rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|{digits}|{_MARKS}[\r\n]*|{_SPACES}"


def _cased_words(suffix: str, digits: str) -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}|{_MARKS}[\r\n/]*|{_SPACES}"


class Splitter(NamedTuple):
    names: tuple[str, ...]  # llama.cpp's; the first is the one written
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary is taken without merging

    def build(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


_SPLITTERS = (
    Splitter(("gpt-2", "phi-2", "mpt", "olmo"), (_GPT2,)),
    Splitter(("smollm", "starcoder", "refact", "command-r", "exaone"), (r"\p{N}", _GPT2)),
    Splitter(("llama-bpe", "llama3", "llama-v3", "falcon3"), (_words(r"\p{N}{1,3}"),), True),
    Splitter(("dbrx", "smaug-bpe"), (_words(r"\p{N}{1,3}"),)),
    Splitter(("qwen2", "deepseek-r1-qwen", "stablelm2"), (_words(r"\p{N}"),)),
    Splitter(("tekken",), (_cased_words("", r"\p{N}"),), True),
    Splitter(("gpt-4o", "llama4"), (_cased_words(f"{_SUFFIXES}?", r"\p{N}{1,3}"),)),
)


def splitter_named(name: str) -> Splitter | None:
    return next((splitter for splitter in _SPLITTERS if name in splitter.names), None)


def name_of_splitter(tokenizer: Tokenizer) -> str:
    """Found by how it splits, so that a fine-tune with new tokens is recognized too."""
    pieces = tokenizer.pre_tokenizer.pre_tokenize_str(_SAMPLE)
    alike = (s for s in _SPLITTERS if s.build().pre_tokenize_str(_SAMPLE) == pieces)
    return next((splitter.names[0] for splitter in alike), "default")
