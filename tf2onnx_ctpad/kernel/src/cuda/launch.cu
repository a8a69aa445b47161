// The only file that needs nvcc: device memory, and queueing the kernels on the caller's stream.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "cuda/dispatch.cuh"

namespace {

const char* message(cudaError_t error) {
  cudaGetLastError();  // or the next launch would report this error again
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

struct OnStream {
  cudaStream_t stream;

  template <typename... Parameters, typename... Arguments>
  const char* operator()(void (*kernel)(Parameters...), unsigned blocks, int threads, Arguments... arguments) const {
    kernel<<<blocks, threads, 0, stream>>>(arguments...);
    return message(cudaGetLastError());
  }
};

}  // namespace

const char* ctpad_cuda_pack(const CtpadProblem* raw, const void* w, void** packed, void* stream) {
  const OnStream launch{static_cast<cudaStream_t>(stream)};
  ctpad::Problem problem;
  int64_t bytes;
  if (!w || !packed) return "w and packed must not be null";
  *packed = nullptr;
  const char* error = ctpad::validate(raw, problem);
  if (!error) error = ctpad::packed_bytes(problem, bytes);
  if (!error) error = message(cudaMalloc(packed, bytes));
  if (!error) error = ctpad::dispatch_packing(problem, w, *packed, launch);
  if (!error) error = message(cudaStreamSynchronize(launch.stream));  // later runs may be on other streams
  if (error) ctpad_cuda_release(*packed), *packed = nullptr;
  return error;
}

void ctpad_cuda_release(void* packed) {
  if (packed) message(cudaFree(packed));
}

const char* ctpad_cuda_run_packed(const CtpadProblem* raw, const void* x, const void* packed, const void* bias, void* y,
                                  void* stream) {
  ctpad::Problem problem;
  if (const char* error = ctpad::validate(raw, x, packed, y, problem)) return error;
  if (!problem.batch) return nullptr;
  const OnStream launch{static_cast<cudaStream_t>(stream)};
  return ctpad::dispatch(problem, ctpad::choose_tile(problem), x, packed, bias, y, launch);
}

const char* ctpad_cuda_run(const CtpadProblem* raw, const void* x, const void* w, const void* bias, void* y,
                           void* stream) {
  const OnStream launch{static_cast<cudaStream_t>(stream)};
  ctpad::Problem problem;
  int64_t bytes;
  if (const char* error = ctpad::validate(raw, x, w, y, problem)) return error;
  if (!problem.batch) return nullptr;
  if (const char* error = ctpad::packed_bytes(problem, bytes)) return error;

  void* packed = nullptr;
  const bool is_queued = !message(cudaMallocAsync(&packed, bytes, launch.stream));  // not every device has memory pools
  const char* error = is_queued ? nullptr : message(cudaMalloc(&packed, bytes));
  if (error) return error;
  error = ctpad::dispatch_packing(problem, w, packed, launch);
  if (!error) error = ctpad_cuda_run_packed(raw, x, packed, bias, y, stream);
  const char* const freeing = message(is_queued ? cudaFreeAsync(packed, launch.stream) : cudaFree(packed));
  return error ? error : freeing;
}
