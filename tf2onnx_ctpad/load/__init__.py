"""Loading, freezing and running each kind of TensorFlow model.

`spec`, `keras_headers`, `unused_options` and `startup` can be imported without TensorFlow.
"""
