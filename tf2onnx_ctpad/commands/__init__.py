"""The implementations of the commands and the Python API, and their reports."""
