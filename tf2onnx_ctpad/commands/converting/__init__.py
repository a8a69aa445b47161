"""The steps of `convert` and `fix`, shared by the commands and the Python API."""
