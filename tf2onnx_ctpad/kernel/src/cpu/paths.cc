// The inner loops for each instruction set. One build holds them all, and chooses among them as it runs.
#include <cmath>

#include "common/problem.h"
#include "cpu/float16.h"
#include "cpu/path.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define CTPAD_UNROLL _Pragma("GCC unroll 32")
#define CTPAD_INLINE inline __attribute__((always_inline))

namespace ctpad {
namespace {

namespace portable {
#define CTPAD_TARGET
constexpr char kName[] = "portable";
constexpr int kRegisters = 16;
using Vector = float __attribute__((vector_size(16)));
inline Vector splat(float value) { return Vector{value, value, value, value}; }
inline Vector multiply_add(Vector x, Vector w, Vector sum) {
  for (int lane = 0; lane < 4; ++lane) sum[lane] = std::fma(x[lane], w[lane], sum[lane]);
  return sum;
}
#include "cpu/tiles.h"
}  // namespace portable

#if defined(__x86_64__)

namespace avx2 {
#define CTPAD_TARGET __attribute__((target("avx2,fma")))
constexpr char kName[] = "AVX2";
constexpr int kRegisters = 16;
using Vector = float __attribute__((vector_size(32)));
CTPAD_TARGET inline Vector splat(float value) { return _mm256_set1_ps(value); }
CTPAD_TARGET inline Vector multiply_add(Vector x, Vector w, Vector sum) { return _mm256_fmadd_ps(x, w, sum); }
#include "cpu/tiles.h"
}  // namespace avx2

namespace avx512 {
#ifndef CTPAD_EMULATE_AVX512  // the tests then bring the two intrinsics, so that any processor runs these tiles
#define CTPAD_TARGET __attribute__((target("avx512f")))
bool is_usable() { return __builtin_cpu_supports("avx512f"); }
#else
#define CTPAD_TARGET
bool is_usable() { return true; }
#endif
constexpr char kName[] = "AVX-512";
constexpr int kRegisters = 32;
using Vector = float __attribute__((vector_size(64)));
CTPAD_TARGET inline Vector splat(float value) { return _mm512_set1_ps(value); }
CTPAD_TARGET inline Vector multiply_add(Vector x, Vector w, Vector sum) { return _mm512_fmadd_ps(x, w, sum); }
#include "cpu/tiles.h"
}  // namespace avx512

#elif defined(__aarch64__)

namespace neon {
#define CTPAD_TARGET
constexpr char kName[] = "NEON";
constexpr int kRegisters = 32;
using Vector = float32x4_t;
inline Vector splat(float value) { return vdupq_n_f32(value); }
inline Vector multiply_add(Vector x, Vector w, Vector sum) { return vfmaq_f32(sum, x, w); }
#include "cpu/tiles.h"
}  // namespace neon

#endif

}  // namespace

const std::vector<Path>& usable_paths() {
  static const std::vector<Path> paths = [] {
    std::vector<Path> found;
#if defined(__x86_64__)
    if (avx512::is_usable()) found.push_back(avx512::kPath);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(avx2::kPath);
#elif defined(__aarch64__)
    found.push_back(neon::kPath);
#endif
    found.push_back(portable::kPath);
    return found;
  }();
  return paths;
}

}  // namespace ctpad
