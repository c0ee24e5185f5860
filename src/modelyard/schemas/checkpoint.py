"""Pinned checkpoints: where each one is, and the checksums of its files."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, model_validator

from modelyard.core.digest import digest_of
from modelyard.schemas.calibration import CalibrationPlan
from modelyard.schemas.encoding import Encoding
from modelyard.schemas.quant import QUANTS
from modelyard.schemas.tasks import Task

Form = Literal["weights", "adapter", "gguf", "onnx", "flow", "outside"]
SHA256 = r"^[0-9a-f]{64}$"
DRAFT_QUANT, DRAFT_WEIGHTS = "q8_0", "draft.gguf"  # How an artifact holds a draft model.
_ENGINE_BYTES = 300_000_000
_BATCH_TOKENS = 512  # An engine allocates logits for this many tokens.


def validate_file_name(name: str) -> str:
    if "\\" in name or ":" in name or "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise ValueError("A file name must be a relative path inside its folder")
    return name


class File(BaseModel, frozen=True):
    name: Annotated[str, Field(max_length=255), AfterValidator(validate_file_name)]
    bytes: int = Field(ge=0)
    sha256: str = Field(pattern=SHA256)


class Upload(BaseModel, frozen=True):
    """How much of a file the server holds."""

    received: int
    complete: bool


class Checkpoint(BaseModel, frozen=True):
    origin: Literal["hub", "folder", "upload", "url"]
    location: str  # A hub id, or a folder on the server's or the submitter's machine.
    commit: str | None = None
    form: Form
    files: list[File]
    base: "Checkpoint | None" = None
    license: str = ""  # As its model card names it, if it has one.
    warning: str = ""  # Why this may not be the checkpoint that was meant.
    quant: str | None = None  # Set if its weights are dequantized when they are loaded.

    @property
    def content(self) -> str:
        """A digest that is equal for checkpoints with the same bytes, whatever their origin."""
        return digest_of(self.files, self.base and self.base.content)

    @property
    def loaded_bytes(self) -> int:
        """An upper bound on the size of its own files, with quantized weights at 16 bits."""
        stored = sum(file.bytes for file in self.files)
        return int(stored * 16 / QUANTS[self.quant].bits) if self.quant else stored

    @property
    def parts(self) -> list["Checkpoint"]:
        return [self.base, self] if self.base else [self]


class Shape(BaseModel, frozen=True):
    """The model's dimensions, which planning reads before the weights are downloaded."""

    architecture: str
    parameters: int
    vocabulary: int = 0
    width: int = 0
    tied: bool = False  # Whether the input and output embeddings are tied.
    max_context: int = 0
    usual_context: int = 0  # The upper bound on the default context.
    context_note: str = ""  # Why `max_context` is less than the checkpoint declares.
    sliding_window: int | None = None  # Set only if the engine implements it.
    cache_bytes_per_token: int = 0
    state_bytes_per_slot: int = 0  # The state of a hybrid's recurrent layers, for one sequence.
    supports_fp8: bool = True  # Whether packaging can quantize it to fp8.
    mxfp4_parameters: int = 0  # Those that the checkpoint holds in MXFP4, and no adapter changes.
    attention_heads: int = 0
    kv_heads: int = 0
    # If `max_context` is limited to a sliding window, this is the checkpoint's own limit.
    windowed_context: int = 0

    def with_window_applied(self) -> "Shape":
        """Return the shape for an engine that applies every sliding window, as vLLM does."""
        if self.windowed_context <= self.max_context:
            return self
        limits = {"max_context": self.windowed_context, "sliding_window": self.max_context}
        return self.model_copy(update=limits | {"context_note": "", "windowed_context": 0})

    def cache_bytes(self, cached_tokens: int, slots: int) -> int:
        """Return the size of the KV cache and of any recurrent state."""
        return cached_tokens * self.cache_bytes_per_token + slots * self.state_bytes_per_slot

    def replica_bytes(self, weights: int, cached_tokens: int, slots: int = 1) -> int:
        """Estimate one replica's memory."""
        if not self.cache_bytes_per_token:
            return int(1.3 * weights) + _ENGINE_BYTES
        logits = 4 * _BATCH_TOKENS * self.vocabulary
        return weights + self.cache_bytes(cached_tokens, slots) + _ENGINE_BYTES + logits


class Draft(BaseModel, frozen=True):
    """A draft model for speculative decoding. It is packaged into the served model's artifact."""

    checkpoint: Checkpoint
    shape: Shape
    bytes: int  # An estimate of its packaged weights.

    def memory_bytes(self, context: int) -> int:
        """Estimate what it adds to a replica. It drafts for one sequence at a time."""
        return self.bytes + self.shape.cache_bytes(context, 1)


class Candidate(BaseModel, frozen=True):
    """A quantization to try, and its result."""

    quant: str
    bytes: int  # An estimate until it is packaged.
    outcome: Literal["untried", "passed", "failed", "skipped"] = "untried"
    kl: float | None = None
    reason: str = ""


class Inputs(BaseModel, frozen=True):
    """What a release is built from and verified against. It is fixed at submission."""

    kind: str  # The name of its model kind.
    task: Task  # "chat" for any generative model; packaging finds out if it has no chat template.
    format: str  # The name of its artifact's format, or "" if it has no artifact.
    checkpoint: Checkpoint
    original: Checkpoint | None  # None if there is nothing to verify it against.
    shape: Shape
    ready_made: str | None = None  # The quantization of weights that are released unchanged.
    encoding: Encoding | None = None
    calibration: CalibrationPlan | None = None  # None if weights are only rounded.
    samples: list[Any] = []  # The requests that a flow is warmed up with.
    draft: Draft | None = None

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        """Work out the kind, task and format, which version 0.1.0 did not store."""
        if not isinstance(stored, dict) or "kind" in stored:
            return stored
        if stored.get("encoding"):
            implied = "encoder", stored["encoding"]["task"], "onnx"
        else:
            generative = "generative", "chat", "safetensors" if stored.get("for_vllm") else "gguf"
            implied = {
                "outside": ("external", "chat", ""),
                "onnx": ("tensor", "tensor", "onnx"),
                "flow": ("flow", "flow", "python"),
            }.get(stored["checkpoint"]["form"], generative)
        return stored | dict(zip(("kind", "task", "format"), implied, strict=True))

    def calibration_for(self, quant: str) -> CalibrationPlan | None:
        return self.calibration.for_quant(quant) if self.calibration else None

    @property
    def parts(self) -> list[Checkpoint]:
        """Every checkpoint that the release reads, a draft model's included."""
        return [*self.lineage, self.draft.checkpoint] if self.draft else self.lineage

    @property
    def lineage(self) -> list[Checkpoint]:
        """The checkpoints that the model comes from: its own, its original, and their bases."""
        original = self.original.parts if self.original else []
        own = self.checkpoint.parts
        return own + [part for part in original if part not in own]

    @property
    def warnings(self) -> list[str]:
        return [part.warning for part in self.parts if part.warning]
