// The two AVX-512 intrinsics of the CPU kernel, lane by lane, so that a processor without them runs those tiles.
#pragma once

#include <immintrin.h>

#include <cmath>

using Lanes = float __attribute__((vector_size(64)));

inline Lanes emulated_splat(float value) {
  Lanes result;
  for (int lane = 0; lane < 16; ++lane) result[lane] = value;
  return result;
}

inline Lanes emulated_multiply_add(Lanes x, Lanes w, Lanes sum) {
  for (int lane = 0; lane < 16; ++lane) sum[lane] = std::fma(x[lane], w[lane], sum[lane]);
  return sum;
}

#define CTPAD_EMULATE_AVX512
#define _mm512_set1_ps emulated_splat
#define _mm512_fmadd_ps emulated_multiply_add
