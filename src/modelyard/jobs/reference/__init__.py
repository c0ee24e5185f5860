"""Originals under transformers, which artifacts are held to. No job of its own."""
