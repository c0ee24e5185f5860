"""The life of a release. Nothing else changes a status."""
