"""What onnxruntime's CUDA provider does with a model.

A copy is a Memcpy node of the provider's graph, without our kernel library, and its bytes count a dynamic batch as 1.
Feeding inputs, fetching outputs and handing values into a subgraph are not counted.
"""
