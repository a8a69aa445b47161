/* Every call besides cuDNN's convolutions that would start work on a GPU. Each adds a line to $PRETEND_CUDNN_LOG. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long launch(void) {
  FILE* log = fopen(getenv("PRETEND_CUDNN_LOG"), "a");
  fputs("launch\n", log);
  return fclose(log);
}

#define LAUNCHES(name) extern __typeof(launch) name __attribute__((alias("launch")));
LAUNCHES(cudaLaunchKernel)
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cudaMemsetAsync)
LAUNCHES(cudaMemcpy2DAsync)
LAUNCHES(cublasScopy_v2)
LAUNCHES(cublasSgeam)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cudnnActivationForward)
LAUNCHES(cudnnAddTensor)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationForwardTraining)
LAUNCHES(cudnnPoolingForward)
LAUNCHES(cudnnReduceTensor)
LAUNCHES(cudnnSoftmaxForward)

enum { kWithinTheDevice = 3 };

long cudaMemcpyAsync(void* target, const void* source, size_t bytes, int direction) {
  memmove(target, source, bytes);
  return direction == kWithinTheDevice ? launch() : 0;
}
