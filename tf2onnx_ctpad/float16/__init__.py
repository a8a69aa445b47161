"""`--float16`: the rewrite, its calibration, and its emulation on the CPU.

A value stays float32 if it is within a factor of 8 of 65,504, lies all below 1e-4, or grows with the input's size. So
does a node that multiplies the error by 4, to over 0.4% of its peak. By rule, so do sums, powers, quantized nodes,
subgraphs, Fourier transforms, and the ops whose CUDA kernels lack float16 or hold a variance in it.

onnxconverter-common is not used, since it writes an invalid model when a float32 and a float16 node share a constant.
"""
