"""Graph rewrites: one file for each strategy, and the clean-ups around the layers."""
