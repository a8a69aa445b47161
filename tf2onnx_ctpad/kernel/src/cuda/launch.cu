// The only file that needs nvcc: it queues the kernel on the caller's stream.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "cuda/kernel.cuh"

namespace {

struct OnStream {
  cudaStream_t stream;

  template <typename... Parameters, typename... Arguments>
  const char* operator()(void (*kernel)(Parameters...), unsigned blocks, Arguments... arguments) const {
    kernel<<<blocks, ctpad::kThreads, 0, stream>>>(arguments...);
    const cudaError_t error = cudaGetLastError();
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
  }
};

}  // namespace

const char* ctpad_cuda_run(const CtpadProblem* raw, const void* x, const void* w, const void* bias, void* y,
                           void* stream) {
  ctpad::Problem problem;
  if (const char* error = ctpad::validate(raw, x, w, y, problem)) return error;
  return ctpad::dispatch(problem, ctpad::choose_tile(problem), x, w, bias, y,
                         OnStream{static_cast<cudaStream_t>(stream)});
}
