"""Operator fusion: merging several nodes into one, or into a layer's weights."""
