"""Loading, freezing and running each kind of TensorFlow model. Only `spec` can be imported without TensorFlow."""
