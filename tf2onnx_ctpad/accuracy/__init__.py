"""Inputs, comparison, timing and reports. TensorFlow is reached only through `sources`."""
