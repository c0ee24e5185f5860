"""The modules.json file, in which sentence-transformers lists a model's modules."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import decode
from modelyard.schemas.checkpoint import validate_file_name

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
# The Transformer module's config is the first of these. Only early versions wrote the others.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_MAX_MODULES = 64


class ListedModule(BaseModel):
    name: str
    type: str  # The dotted name of its class, which is compared but never imported.
    path: Annotated[
        str, Field(max_length=200), AfterValidator(lambda path: path and validate_file_name(path))
    ]

    def file(self, name: str) -> str:
        """Return the name, in the checkpoint, of one of the module's files."""
        return f"{self.path}/{name}" if self.path else name


_MODULE_LIST: TypeAdapter[list[ListedModule]] = TypeAdapter(
    Annotated[list[ListedModule], Field(min_length=1, max_length=_MAX_MODULES)]
)


def parse_modules(data: bytes, where: str) -> list[ListedModule]:
    try:
        return _MODULE_LIST.validate_json(decode(data, MODULES))
    except ValidationError:
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"{MODULES} in {where} is not a list of up to {_MAX_MODULES} modules, "
            "each with a name, a type and a path inside the checkpoint.",
            "Save the model again with sentence-transformers.",
        ) from None
