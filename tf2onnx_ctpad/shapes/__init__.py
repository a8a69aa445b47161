"""Tensor sizes as expressions, for TensorFlow's graphs and ONNX's alike. `engine.py` is the entry point.

A size is a polynomial in the inputs' sizes, with floor division, max, min and broadcasting as further symbols. The
engine assumes this much:

- Every op runs without an error, so two sizes that a Concat needs to be equal are equal.
- A constant of 10^9 or more means "no limit", and a small multiple of a size is exact in int32 and in float32.
- A tensor that is reshaped is not empty. A computed size that could still be 0 is a new symbol.
- Two inputs' axes may differ even if they have one name, since no runtime enforces that.
"""
