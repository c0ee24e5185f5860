"""The inference routes."""
