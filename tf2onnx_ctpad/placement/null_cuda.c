/* The few CUDA calls whose answers onnxruntime's CUDA provider looks at while it opens a session. They pretend that
 * there is one GPU, whose memory is the host's. null_cuda.py makes every other call return 0, which means success. */
#define __CUDA_RUNTIME_API_H__ /* only the types are wanted: our prototypes differ from the real ones */
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

#define ALIAS(name, target) extern __typeof(target) name __attribute__((alias(#target)));

static const size_t memory_bytes = (size_t)16 << 30;

static long allocate(void** result, size_t bytes) { return posix_memalign(result, 256, bytes + 1); }
ALIAS(cudaMalloc, allocate)
ALIAS(cudaMallocHost, allocate)
ALIAS(cudaHostAlloc, allocate)

static long release(void* memory) { return free(memory), 0; }
ALIAS(cudaFree, release)
ALIAS(cudaFreeHost, release)

static long copy(void* target, const void* source, size_t bytes) { return memmove(target, source, bytes), 0; }
ALIAS(cudaMemcpy, copy)
ALIAS(cudaMemcpyAsync, copy)

static long make_handle(void** result) { return allocate(result, 1); }
ALIAS(cudaStreamCreate, make_handle)
ALIAS(cudaStreamCreateWithFlags, make_handle)
ALIAS(cudaEventCreate, make_handle)
ALIAS(cudaEventCreateWithFlags, make_handle)
ALIAS(cublasCreate_v2, make_handle)
ALIAS(cublasLtCreate, make_handle)
ALIAS(cudnnCreate, make_handle)

long cudaGetDeviceProperties(struct cudaDeviceProp* device) {
  *device = (struct cudaDeviceProp){.major = 8, .warpSize = 32, .maxThreadsPerBlock = 1024,
                                    .multiProcessorCount = 64, .totalGlobalMem = memory_bytes};
  return 0;
}
ALIAS(cudaGetDeviceProperties_v2, cudaGetDeviceProperties)

long cudaGetDeviceCount(int* count) { return *count = 1, 0; }
long cudaGetDevice(int* device) { return *device = 0; }
long cudaMemGetInfo(size_t* available, size_t* total) { return *available = *total = memory_bytes, 0; }
long cudaStreamIsCapturing(void* stream, int* status) { return *status = 0; }
long cudnnGetVersion(void) { return 91000; }
