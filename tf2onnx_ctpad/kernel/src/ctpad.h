/* The plain C entry points of the kernel library, for callers without onnxruntime (CuPy, PyTorch, ctypes).
 *
 * Tensors are dense and channels first: x is [batch, in_channels, in_size...], w is [in_channels,
 * out_channels / groups, kernel...], bias is [out_channels] or NULL, and y is [batch, out_channels, out_size...].
 * Each function returns NULL on success, and otherwise a message that the caller must not free. */
#pragma once

#include <stdint.h>

#define CTPAD_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* Always three spatial axes. A 1D or 2D layer fills the leading ones with size, kernel, stride and dilation 1. */
typedef struct CtpadProblem {
  int64_t is_float16; /* of all four tensors; sums are float32 either way */
  int64_t batch, in_channels, out_channels, groups;
  int64_t in_size[3], kernel[3], stride[3], dilation[3];
  int64_t pad_begin[3], out_size[3]; /* the window: the trailing pad and output_padding are implied */
} CtpadProblem;

/* On the calling thread. A nonzero `portable` rules out the AVX2 path, which gives the same bits. */
CTPAD_EXPORT const char* ctpad_cpu_run(const CtpadProblem* problem, const void* x, const void* w, const void* bias,
                                       void* y, int portable);

/* Device pointers and a cudaStream_t. It queues the work and does not wait. Absent from a build without nvcc. */
CTPAD_EXPORT const char* ctpad_cuda_run(const CtpadProblem* problem, const void* x, const void* w, const void* bias,
                                        void* y, void* stream);

#ifdef __cplusplus
}
#endif
