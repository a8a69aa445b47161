"""Loop-invariant hoisting, and turning loops into recurrent layers."""
