"""From a checkpoint to an artifact."""

# Part of every recipe. Raise it when the same checkpoint would give other bytes.
PACKAGER_VERSION = 1
