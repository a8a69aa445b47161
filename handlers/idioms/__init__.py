"""Idioms that are recognised while the graph is still TensorFlow's, one a file. `registry` lists them."""
