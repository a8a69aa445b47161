"""The strategies for writing a layer, one in each module. `registry` lists them."""
