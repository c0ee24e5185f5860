"""Who is calling, and what they may do."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.names import checked_name
from modelyard.domain.strict import Strict


class Role(StrEnum):
    """Each role may do all that those before it may."""

    INFERENCE = "inference"
    SUBMITTER = "submitter"
    ADMIN = "admin"


_RANK = {role: rank for rank, role in enumerate(Role)}


class Caller(BaseModel, frozen=True):
    name: str
    role: Role

    @property
    def is_admin(self) -> bool:
        return self.role is Role.ADMIN

    def require(self, role: Role) -> None:
        if _RANK[self.role] < _RANK[role]:
            raise ModelyardError(
                Code.FORBIDDEN,
                f"The key '{self.name}' has the role {self.role}, and this needs {role}.",
                f"An admin can run `modelyard keys create NAME --role {role}`.",
            )


class KeyRequest(Strict):
    name: Annotated[str, AfterValidator(checked_name)]
    role: Role = Role.INFERENCE


class Key(BaseModel):
    name: str
    role: Role
    created_at: datetime
    revoked_at: datetime | None = None


class NewKey(Key):
    key: str  # shown once; only its hash is stored
