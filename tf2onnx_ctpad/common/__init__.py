"""Files, formats and constants. The standard library is all that they need."""
