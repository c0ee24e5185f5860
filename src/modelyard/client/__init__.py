"""The Python API, on which the commands are built."""
