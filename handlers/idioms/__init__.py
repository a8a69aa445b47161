"""Groups of TensorFlow ops that are converted as a whole, one in each file. `registry.py` lists them."""
