// The CPU kernel's inner loops: the sum of problem.h for a few output channels along a run of positions.
#pragma once

#include <cmath>
#include <cstddef>

#include "cpu/float16.h"
#include "common/problem.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ctpad {

constexpr int kBlockRows = 6;  // output channels computed together: 6 x 2 vectors of sums fill AVX2's registers
constexpr int kRun = 192;      // positions in one task; a multiple of every tile's width
constexpr int kVector = 8;

struct TapOffsets {
  ptrdiff_t input, weights;
};

struct Strip {
  const float* input;    // the first position, in the first channel of the padded input
  const float* weights;  // [tap][input channel][kBlockRows]
  const float* bias;     // [kBlockRows]
  const TapOffsets *taps, *taps_end;
  ptrdiff_t plane;  // between input channels
  int in_channels, rows;
  int count;  // positions; up to kVector - 1 more may be read and written
};

using Sums = float[kBlockRows][kRun];
using StripFunction = void (*)(const Strip&, Sums&);

inline void strip_portable(const Strip& s, Sums& sums) {
  for (int row = 0; row < s.rows; ++row) {
    float* __restrict__ sum = sums[row];
    for (int i = 0; i < s.count; ++i) sum[i] = s.bias[row];
    for (const TapOffsets* tap = s.taps; tap != s.taps_end; ++tap) {
      for (ptrdiff_t c = 0; c < s.in_channels; ++c) {
        const float* input = s.input + tap->input + c * s.plane;
        const float weight = s.weights[tap->weights + c * kBlockRows + row];
        for (int i = 0; i < s.count; ++i) sum[i] = std::fma(input[i], weight, sum[i]);
      }
    }
    for (int i = 0; i < s.count; ++i) sum[i] = sum[i] == sum[i] ? sum[i] : same_bits<float>(kNanBits);
  }
}

#if defined(__x86_64__)

#define CTPAD_AVX2 __attribute__((target("avx2,fma")))
#define CTPAD_UNROLL _Pragma("GCC unroll 8")

template <int Rows, int Vectors>
CTPAD_AVX2 inline void tile_avx2(const Strip& s, int first, Sums& sums) {
  __m256 sum[Rows][Vectors];
  CTPAD_UNROLL for (int r = 0; r < Rows; ++r) {
    CTPAD_UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] = _mm256_set1_ps(s.bias[r]);
  }
  const ptrdiff_t plane = s.plane, weight_count = ptrdiff_t{s.in_channels} * kBlockRows;
  for (const TapOffsets* tap = s.taps; tap != s.taps_end; ++tap) {
    const float* input = s.input + first + tap->input;
    const float *weights = s.weights + tap->weights, *const end = weights + weight_count;
    do {
      __m256 inputs[Vectors];
      CTPAD_UNROLL for (int v = 0; v < Vectors; ++v) inputs[v] = _mm256_loadu_ps(input + v * kVector);
      CTPAD_UNROLL for (int r = 0; r < Rows; ++r) {
        const __m256 weight = _mm256_set1_ps(weights[r]);
        CTPAD_UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] = _mm256_fmadd_ps(inputs[v], weight, sum[r][v]);
      }
      input += plane;
    } while ((weights += kBlockRows) != end);
  }
  CTPAD_UNROLL for (int r = 0; r < Rows; ++r) {
    CTPAD_UNROLL for (int v = 0; v < Vectors; ++v) {
      const __m256 nan = _mm256_castsi256_ps(_mm256_set1_epi32(kNanBits));
      const __m256 is_nan = _mm256_cmp_ps(sum[r][v], sum[r][v], _CMP_UNORD_Q);
      _mm256_storeu_ps(&sums[r][first + v * kVector], _mm256_blendv_ps(sum[r][v], nan, is_nan));
    }
  }
}

// Fewer rows take wider tiles, to keep enough independent sums in flight.
template <int Rows, int Vectors>
CTPAD_AVX2 void rows_avx2(const Strip& s, Sums& sums, int first = 0) {
  for (; s.count - first > (Vectors - 1) * kVector; first += Vectors * kVector) {
    tile_avx2<Rows, Vectors>(s, first, sums);
  }
  if constexpr (Vectors > 1) rows_avx2<Rows, (Vectors + 1) / 2>(s, sums, first);
}

inline void strip_avx2(const Strip& s, Sums& sums) {
  switch (s.rows) {
    case 1: return rows_avx2<1, 8>(s, sums);
    case 2: return rows_avx2<2, 4>(s, sums);
    case 3: return rows_avx2<3, 3>(s, sums);
    case 4: return rows_avx2<4, 3>(s, sums);
    case 5: return rows_avx2<5, 2>(s, sums);
    default: return rows_avx2<6, 2>(s, sums);
  }
}

inline StripFunction fastest_strip() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? strip_avx2 : strip_portable;
}

// A session can set flush-to-zero on its threads, and that would change the bits.
class ExactSubnormals {
 public:
  ExactSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ & ~0x8040u); }
  ~ExactSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
};

#else

inline StripFunction fastest_strip() { return strip_portable; }
struct ExactSubnormals {};

#endif

}  // namespace ctpad
