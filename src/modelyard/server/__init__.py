"""The HTTP server: routes and wiring, and no rules."""
