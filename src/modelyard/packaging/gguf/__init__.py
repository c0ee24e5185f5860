"""The GGUF format: its header, its types, its vocabulary, and writing it."""
