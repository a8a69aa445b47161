// Just enough of CUDA for a host compiler. A block's threads are fibers, which is fast, or with SHIM_THREADS real
// threads at a barrier, which the sanitizers can follow.
#pragma once

#include <pthread.h>
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static

// The compiler's own conversions, which are independent of the CPU kernel's.
using __half = _Float16;
inline float __half2float(__half value) { return value; }
inline __half __float2half_rn(float value) { return static_cast<__half>(value); }

inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
struct alignas(8) int2 {
  int x, y;
};

struct Index {
  unsigned x;
};
inline thread_local Index threadIdx, blockIdx;

namespace shim {

#ifdef SHIM_THREADS

inline pthread_barrier_t barrier;
inline void synchronise() { pthread_barrier_wait(&barrier); }

inline void launch(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  pthread_barrier_init(&barrier, nullptr, threads);
  std::vector<std::thread> workers;
  for (unsigned thread = 0; thread < threads; ++thread) {
    workers.emplace_back([&, thread] {
      threadIdx.x = thread;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        kernel();
        synchronise();  // blocks take turns with the one copy of shared memory
      }
    });
  }
  for (std::thread& worker : workers) worker.join();
  pthread_barrier_destroy(&barrier);
}

#else

inline ucontext_t scheduler;
inline std::vector<ucontext_t> fibers;
inline const std::function<void()>* body;
inline unsigned finished;
inline void synchronise() { swapcontext(&fibers[threadIdx.x], &scheduler); }

inline void launch(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  constexpr size_t kStack = 32 << 10;
  static std::vector<char> stacks(kStack * 1024);
  fibers.resize(threads);
  body = &kernel;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned thread = 0; thread < threads; ++thread) {
      getcontext(&fibers[thread]);
      fibers[thread].uc_stack = {&stacks[thread * kStack], 0, kStack};
      fibers[thread].uc_link = &scheduler;
      makecontext(&fibers[thread], [] { (*body)(), ++finished; }, 0);
    }
    for (finished = 0; !finished;) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) swapcontext(&scheduler, &fibers[threadIdx.x]);
    }
    if (finished != threads) std::abort();  // some threads left while others waited at a barrier
  }
}

#endif

}  // namespace shim

inline void __syncthreads() { shim::synchronise(); }
