"""What the tests, the benchmark and the GPU check share. It is not installed."""
