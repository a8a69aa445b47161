/* The plain C entry points of the kernel library, for callers without onnxruntime (CuPy, PyTorch, ctypes).
 *
 * Tensors are dense and channels first: x is [batch, in_channels, in_size...], w is [in_channels,
 * out_channels / groups, kernel...], bias is [out_channels] or NULL, and y is [batch, out_channels, out_size...].
 * Each function returns NULL on success, and otherwise a message that the caller must not free.
 *
 * The same bits everywhere: each output starts from its bias. Then, for each tap that reaches it and each input
 * channel, both ascending, it takes one float32 fused multiply-add. float16 is rounded once, at the end, and every NaN
 * is stored with one bit pattern. Threads, tiles and vector width only decide which outputs are computed together. */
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

/* A JSON object: the library's `version`, the `op_version` that it knows, the `cpu` path that it takes on this
 * processor, and for the CUDA back end the `cuda` release and the `architectures` (null and empty without one). */
CTPAD_EXPORT const char* ctpad_describe(void);

/* On the calling thread. A nonzero `portable` rules out the vector instructions, which give the same bits. */
CTPAD_EXPORT const char* ctpad_cpu_run(const CtpadProblem* problem, const void* x, const void* w, const void* bias,
                                       void* y, int portable);

/* The rest is absent from a build without nvcc, and takes device pointers and a cudaStream_t.
 * This queues the work and does not wait, if the device has memory pools. It packs the weights anew in each call. */
CTPAD_EXPORT const char* ctpad_cuda_run(const CtpadProblem* problem, const void* x, const void* w, const void* bias,
                                        void* y, void* stream);

/* For weights that stay the same: pack them once, which waits, and use them at any input size until you release them.
 */
CTPAD_EXPORT const char* ctpad_cuda_pack(const CtpadProblem* problem, const void* w, void** packed, void* stream);
CTPAD_EXPORT const char* ctpad_cuda_run_packed(const CtpadProblem* problem, const void* x, const void* packed,
                                               const void* bias, void* y, void* stream);
CTPAD_EXPORT void ctpad_cuda_release(void* packed);

#ifdef __cplusplus
}
#endif
