"""What an artifact format is given to export, and what it returns."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

from tokenizers import Tokenizer

from modelyard.schemas.artifact import PROMPTING, TOKENIZER, Manifest, Prompting
from modelyard.schemas.checkpoint import File
from modelyard.schemas.generation import Message, Sampling
from modelyard.schemas.spec import Generation
from modelyard.storage.artifacts import ArtifactStore, read_part

# Renders a chat template's source with messages and variables, or raises a ModelyardError.
Render = Callable[[str, Sequence[Message], Mapping[str, Any]], str]

# Other programs have other defaults, so an export states these even if the release does not.
_DEFAULT_SAMPLING = Sampling(temperature=1, top_k=0, top_p=1, min_p=0, repetition_penalty=1)
_READ_BYTES = 8 << 20


@dataclass(frozen=True)
class ExportSource:
    """A release to export. Its methods and properties may block on the store."""

    model: str
    store: ArtifactStore
    manifest: Manifest
    context: int
    generation: Generation
    stops: list[str]  # The release's stop strings, and its persona's.
    render: Render

    def read(self, name: str) -> str:
        return read_part(self.store.fetch(self.manifest.digest, weights=False), name)

    @cached_property
    def prompting(self) -> Prompting:
        return Prompting.model_validate_json(self.read(PROMPTING))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self.read(TOKENIZER))

    @cached_property
    def added_bos(self) -> str:
        """The token that the tokenizer puts before a plain prompt, or "" if it adds none."""
        first, bare = (
            self.tokenizer.encode("a", add_special_tokens=add).ids[:1] for add in (True, False)
        )
        return str(self.tokenizer.id_to_token(first[0])) if first != bare else ""

    @cached_property
    def control_tokens(self) -> list[str]:
        added = self.tokenizer.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special]

    @property
    def end_tokens(self) -> list[int]:
        """The ids that end a reply, starting with the tokenizer's EOS token."""
        eos = self.tokenizer.token_to_id(self.prompting.special_tokens.get("eos_token", ""))
        return sorted(self.prompting.end_tokens, key=lambda id: id != eos)

    @property
    def sampling(self) -> Sampling:
        """The sampling parameters of a request that sets none."""
        sampling = self.generation.over(_DEFAULT_SAMPLING)
        return sampling.model_copy(update={"top_k": max(sampling.top_k or 0, 0)})

    @property
    def seed(self) -> int | None:
        """The release's seed, in the range that llama.cpp takes."""
        return None if self.generation.seed is None else self.generation.seed % (2**31 - 1)

    def copies(self, *, without: Collection[str] = ()) -> list["FileCopy"]:
        return [FileCopy(file) for file in self.manifest.files if file.name not in without]


class FileCopy(NamedTuple):
    """One of the artifact's files, in which `header` replaces the first `skipped` bytes."""

    file: File
    header: bytes = b""
    skipped: int = 0

    @property
    def size(self) -> int:
        return len(self.header) + self.file.bytes - self.skipped

    def blocks(self, stream: BinaryIO, start: int, stop: int) -> Iterator[bytes]:
        """Yield a range of the copy's bytes, given the artifact's file as `stream`."""
        yield self.header[start:stop]
        start = max(start, len(self.header))
        stream.seek(start - len(self.header) + self.skipped)
        for position in range(start, stop, _READ_BYTES):
            yield stream.read(min(_READ_BYTES, stop - position))


@dataclass
class Bundle:
    """One format's export, apart from the model card."""

    library: str  # The Hugging Face Hub's name for what runs it.
    copies: list[FileCopy]
    usage: str  # Markdown that says how to run it.
    texts: dict[str, str] = field(default_factory=dict)  # Generated files, by name.
    warnings: list[str] = field(default_factory=list)
    license: str = ""  # If the weights file names one.
