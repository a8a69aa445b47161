"""`scripts/gpu_check`, and the CUDA provider on do-nothing libraries."""
