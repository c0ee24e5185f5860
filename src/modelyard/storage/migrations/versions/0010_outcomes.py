"""Why a batch's requests got no answer, removed workers, and which feedback was a boolean."""

import sqlalchemy as sa
from alembic import op

from modelyard.storage.migrations.columns import MOMENT, WHOLE

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("batches", sa.Column("not_run", WHOLE))
    op.add_column("batches", sa.Column("first_error", sa.Text))
    op.add_column("workers", sa.Column("removed_at", MOMENT))
    op.add_column("feedback", sa.Column("is_boolean", sa.Boolean))
