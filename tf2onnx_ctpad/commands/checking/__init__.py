"""`check`: inputs, comparison, blame and reports. TensorFlow is reached only through `sources`."""
