"""Giving each computation one form: constant folding, common subexpression elimination and algebra."""
