"""The inputs and outputs of encoders and tensor models."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from modelyard.schemas.tasks import EncoderTask

ENCODING_FILE = "encoding.json"
SIGNATURE_FILE = "signature.json"  # The inputs and outputs of a user's own ONNX model.
SAMPLES_FILE = "samples.json"  # A flow's sample requests.

MAX_TEXTS, MAX_CHARACTERS = 2048, 1_000_000  # These limits apply to each request.

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len", "last"]
# These are classes in torch.nn.
DenseActivation = Literal[
    "Identity", "Tanh", "Sigmoid", "ReLU", "LeakyReLU", "GELU", "SiLU", "ELU", "Mish", "Softplus"
]

# As in sentence-transformers, every embedder has these prompts, empty unless it sets them.
BUILT_IN_PROMPTS = {"query": "", "document": ""}
# The token type of a prompt that is left out of pooling. The model sees type 0.
UNPOOLED_TYPE = -1
# Raise this when the same checkpoint would be read or exported differently.
ENCODING_REVISION = 2


class OutputLayer(BaseModel, frozen=True):
    """A sentence-transformers module that transforms the pooled vector."""

    kind: Literal["Dense", "LayerNorm", "Normalize"]
    folder: str = ""  # Where its weights are in the checkpoint.
    in_features: int = 0
    out_features: int = 0
    bias: bool = True
    activation: DenseActivation = "Identity"
    residual: bool = False


class ChatInput(BaseModel, frozen=True):
    """How the chat template is applied, for a model that sentence-transformers gives messages."""

    content_as_parts: bool = False
    add_generation_prompt: bool = False
    variables: dict[str, Any] = {}


class Encoding(BaseModel, frozen=True):
    """How an encoder's inputs are prepared and its outputs are read, from its checkpoint.

    It is fixed at submission and stored, so a release keeps its outputs when a later version
    reads checkpoints differently. A new field's default must be the earlier behaviour.
    """

    task: EncoderTask
    max_tokens: int
    labels: list[str] = []
    activation: Literal["softmax", "sigmoid", "tanh", "none"] = "none"
    is_decoder: bool = False  # A decoder's score is read at the last token.
    pad_token: int = 0
    pooling: list[Pooling] = []  # The pooled vectors are concatenated.
    normalize: bool = False  # This follows `layers`, and precedes `truncate_dim`.
    lower_case: bool = False
    prefix: str = ""  # The default prompt.

    revision: int = 0  # 0 if it was stored without the fields from here on.
    # The sentence-transformers class whose outputs the release must match, if any.
    library: Literal["SentenceTransformer", "CrossEncoder"] | None = None
    prompts: dict[str, str] = {}
    pool_prompt: bool = True
    layers: list[OutputLayer] = []
    truncate_dim: int | None = None
    chat: ChatInput | None = None
    # A causal LM's score is the first token's logit, less the second's. Each is an id or a text.
    score_tokens: list[int | str] = []

    @property
    def rotates_int8(self) -> bool:
        """Whether int8 is packaged with a rotation, and with its sensitive layers in f32."""
        return self.revision >= 2

    def reads_like(self, other: "Encoding") -> bool:
        """Return whether both have the same settings, whichever revision read them."""
        origin = {"revision", "library"}
        return self.model_dump(exclude=origin) == other.model_dump(exclude=origin)

    def to_artifact_json(self) -> str:
        """Return the text of `ENCODING_FILE`. A rebuilt artifact gets the bytes that it had."""
        names = list(Encoding.model_fields)
        newer = set() if self.revision else set(names[names.index("revision") :])
        return self.model_dump_json(indent=2, exclude=newer)


class EncoderRow(NamedTuple):
    """One tokenized input: a text, a pair of texts, or one window of a long text."""

    ids: list[int]
    types: list[int]


class TensorKind(BaseModel):
    """Tensor metadata in the Open Inference Protocol's format. A dimension of -1 is dynamic."""

    name: str
    datatype: str
    shape: list[int]


class Signature(BaseModel):
    inputs: list[TensorKind]
    outputs: list[TensorKind]
