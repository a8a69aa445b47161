"""The flows behind `convert` and `fix`, for the commands and for Python."""
