"""Seeded models, and the oracle that says what they compute."""
