"""The ways to write a layer, one a file. `registry` lists them."""
