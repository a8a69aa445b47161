"""The bundled op: its C++ and CUDA sources in `src`, and their build."""
