"""Replacing complex numbers and Fourier transforms with real ops, while the graph is still a GraphDef."""
