"""`--float16`: the rewrite, its calibration, and its emulation on the CPU."""
