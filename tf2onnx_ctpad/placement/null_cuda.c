/* The few CUDA calls whose answers onnxruntime's CUDA provider looks at while it opens a session. They pretend that
 * there is one GPU, whose memory is the host's. null_cuda.py makes every other call return 0, which means success.
 * No CUDA header is included, so that a C compiler is all that this needs. */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define ALIAS(name, target) extern __typeof(target) name __attribute__((weak, alias(#target)));

static const size_t memory_bytes = (size_t)1 << 40;

/* Aligned as on a GPU. calloc leaves pages untouched until they are used, and the block's start is kept before them. */
static long allocate(void** result, size_t bytes) {
  char* block = calloc(1, bytes + 512);
  if (!block) return 2; /* out of memory */
  void** aligned = (void**)(block + 256 + (-(uintptr_t)block & 255));
  aligned[-1] = block;
  *result = aligned;
  return 0;
}
ALIAS(cudaMalloc, allocate)
ALIAS(cudaMallocHost, allocate)
ALIAS(cudaHostAlloc, allocate)

static long release(void** memory) {
  if (memory) free(memory[-1]);
  return 0;
}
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

/* The start of cudaDeviceProp, as CUDA 11 to 13 lay it out. */
struct Device {
  char identity[288];
  size_t memory_bytes, shared_bytes;
  int registers, warp_size;
  size_t pitch;
  int threads_per_block, unread[9], major, minor, also_unread[4];
  int multiprocessors[2]; /* CUDA 13 reads the first, and earlier releases the second */
  int further[53];
  int threads_per_multiprocessor[6]; /* CUDA 13 reads the first, and CUDA 12 the last */
};

long cudaGetDeviceProperties(struct Device* device) {
  *device = (struct Device){.memory_bytes = memory_bytes, .shared_bytes = 48 << 10, .warp_size = 32,
                            .threads_per_block = 1024, .major = 8, .multiprocessors = {1, 1},
                            .threads_per_multiprocessor = {2048, [5] = 2048}};
  return 0;
}
ALIAS(cudaGetDeviceProperties_v2, cudaGetDeviceProperties)

long cudaGetDeviceCount(int* count) { return *count = 1, 0; }
long cudaGetDevice(int* device) { return *device = 0; }
long cudaMemGetInfo(size_t* available, size_t* total) { return *available = *total = memory_bytes, 0; }
__attribute__((weak)) long cudaStreamIsCapturing(void* stream, int* status) { return *status = 0; }
long cudnnGetVersion(void) { return 91000; }

/* A recurrent layer asks where each of its matrices goes, and how large it is. Each is one element, at the start. */
long cudnnDropoutGetStatesSize(void* handle, size_t* bytes) { return *bytes = 1, 0; }

long cudnnGetRNNWeightParams(void* handle, void* rnn, int layer, size_t bytes, void* space, int gate,
                             void* matrix_descriptor, void** matrix, void* bias_descriptor, void** bias) {
  *matrix = space;
  *bias = space;
  return 0;
}

long cudnnGetTensorNdDescriptor(void* descriptor, int room, int* type, int* rank, int* sizes, int* strides) {
  for (int axis = 0; axis < room; ++axis) sizes[axis] = strides[axis] = 1;
  *rank = room;
  return 0;
}
