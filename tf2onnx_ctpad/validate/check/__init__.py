"""`check`: comparing a model with its reference, and the reports. TensorFlow is reached only through `sources`."""
