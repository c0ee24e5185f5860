"""An artifact's manifest and prompting settings."""

from pydantic import BaseModel

from modelyard.core.digest import digest_of
from modelyard.schemas.checkpoint import File
from modelyard.schemas.tasks import Task

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
PROMPTING = "prompting.json"


class Prompting(BaseModel, frozen=True):
    """A checkpoint's chat template and special tokens, gathered from its config files."""

    chat_template: str | None = None
    tool_chat_template: str | None = None  # The template named `tool_use`, for chats with tools.
    special_tokens: dict[str, str] = {}  # By their names in templates, such as bos_token.
    end_tokens: list[int] = []


class Recipe(BaseModel, frozen=True):
    """The packaging settings. With the checkpoint's content, they fully determine an artifact."""

    quant: str
    packager: int


class Contents(BaseModel, frozen=True):
    """A description of the files that packaging wrote."""

    task: Task
    weights: str  # The file that the engine loads.
    quant: str
    bytes: int  # The size of the weights.
    bits_per_weight: float | None = None
    method: str = ""  # How weights of under 8 bits were chosen, in words.
    format_name: str = ""  # Set where the name of the weights file does not tell.
    tensor_types: dict[str, int] = {}
    warnings: list[str] = []


class Provenance(BaseModel, frozen=True):
    source: str
    commit: str | None
    base: str | None = None
    base_commit: str | None = None
    checkpoint: str  # The digest of the checkpoint's content.
    recipe: Recipe


class Manifest(Provenance, Contents, frozen=True):
    format: int = 1
    digest: str
    files: list[File]


def artifact_digest(files: list[File]) -> str:
    return "sha256:" + digest_of(sorted(files, key=lambda file: file.name))
