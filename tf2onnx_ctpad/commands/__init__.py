"""The flows behind the commands and the Python API, and their reports."""
