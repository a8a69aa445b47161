"""Loading, freezing and running each kind of TensorFlow model.

`spec`, `unused_options` and `startup` can be imported without TensorFlow.
"""
