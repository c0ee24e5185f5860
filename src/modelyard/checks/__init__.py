"""Checks: each is a function from an endpoint to evidence."""
