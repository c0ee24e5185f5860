"""An exported release: its files, and what they could not carry."""

from pydantic import BaseModel

from modelyard.schemas.checkpoint import File


class Export(BaseModel):
    release: str
    format: str
    artifact: str  # The digest of the verified artifact that the weights come from.
    files: list[File]
    warnings: list[str]


class ExportPlan(Export):
    """What a client needs to write an export.

    Generated text comes with the plan, because a model card changes while checks are running.
    The other files are downloaded.
    """

    texts: dict[str, str]  # By file name.
