"""The transposed convolution: its geometry, how a layer is read, and the strategies that rewrite it."""
