// What the CPU and CUDA kernels share: a validated problem, its phases, and the definition of the sum.
//
// Along an axis, the outputs q * stride + r form phase r. One phase is an ordinary convolution with a subset of the
// taps, so no inserted zero is ever multiplied. Both kernels compute every output as
//
//   sum = bias, or +0
//   for each tap of its phase, in row-major order of the kernel:
//     for each input channel of its group, ascending:
//       sum = fma(x, w, sum)            in float32, with x = +0 outside the input
//
// and store any NaN as kNanBits. Tiles, threads and vector widths only choose which outputs are computed together.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "ctpad.h"

#ifdef __CUDACC__
#define CTPAD_SHARED __host__ __device__ __forceinline__
#else
#define CTPAD_SHARED inline
#endif

namespace ctpad {

constexpr uint32_t kNanBits = 0x7fffffff;  // processors disagree on the payload of a NaN that they produce
constexpr int64_t kMaxElements = INT32_MAX - 4096;  // indices are 32 bits, and a tile may overhang
constexpr int64_t kMaxExtent = 1 << 29;

struct Axis {
  int in, kernel, stride, dilation, pad, out;
  int phases;       // those that have an output
  int tap_step;     // between the taps of one phase
  int offset_step;  // how far back in the input each next tap of a phase reads
};

struct Problem {
  bool is_float16;
  int batch, groups, in_channels, out_channels;  // the channels are those of one group
  int in_volume, out_volume, kernel_volume;
  Axis axis[3];
};

// Output q * stride + r takes, for each t < taps, tap first_tap + t * tap_step of input q + offset - t * offset_step.
struct Phase {
  int outputs, taps, first_tap, offset;
};

inline int divide_up(int value, int divisor) { return value / divisor + (value % divisor != 0); }

inline Phase phase_of(const Axis& axis, int r) {
  Phase phase{divide_up(axis.out - r, axis.stride), 0, 0, 0};
  for (int tap = 0; tap < axis.kernel && tap < axis.tap_step; ++tap) {
    const int reach = r + axis.pad - tap * axis.dilation;
    if (reach % axis.stride == 0) {
      phase.taps = divide_up(axis.kernel - tap, axis.tap_step);
      phase.first_tap = tap;
      phase.offset = reach / axis.stride;
      break;
    }
  }
  return phase;
}

// The next input offset of two neighbouring phases, and the tap that each has there, or -1.
struct PairStep {
  int offset, tap[2];
};

// Later taps read earlier inputs in every phase, so two phases can share their loads and each keep its order.
struct PairWalk {
  int done[2] = {0, 0};

  CTPAD_SHARED bool is_over(const Phase& even, const Phase& odd) const {
    return done[0] == even.taps && done[1] == odd.taps;
  }

  CTPAD_SHARED PairStep next(const Axis& axis, const Phase& even, const Phase& odd) {
    const int at_even = done[0] < even.taps ? even.offset - done[0] * axis.offset_step : INT32_MIN;
    const int at_odd = done[1] < odd.taps ? odd.offset - done[1] * axis.offset_step : INT32_MIN;
    PairStep step{at_even > at_odd ? at_even : at_odd, {-1, -1}};
    if (at_even == step.offset) step.tap[0] = even.first_tap + done[0]++ * axis.tap_step;
    if (at_odd == step.offset) step.tap[1] = odd.first_tap + done[1]++ * axis.tap_step;
    return step;
  }
};

inline bool fits(std::initializer_list<int64_t> factors) {
  double product = 1;  // cannot overflow, and is exact near the limit
  for (int64_t factor : factors) product *= static_cast<double>(factor > 0 ? factor : 1);
  return product <= static_cast<double>(kMaxElements);
}

inline int common_divisor(int a, int b) { return b ? common_divisor(b, a % b) : a; }

// Returns what is wrong with `raw`, or null after filling in `problem`.
inline const char* validate(const CtpadProblem* raw, Problem& problem) {
  if (!raw) return "the problem is null";
  const CtpadProblem& p = *raw;
  if (p.batch < 0 || p.in_channels < 1 || p.out_channels < 1) return "the batch is negative, or there are no channels";
  if (p.groups < 1 || p.in_channels % p.groups || p.out_channels % p.groups) return "group must divide the channels";
  for (int i = 0; i < 3; ++i) {
    if (p.in_size[i] < 1 || p.kernel[i] < 1) return "the input and the kernel need a size of at least 1 on every axis";
    if (p.stride[i] < 1 || p.dilation[i] < 1) return "strides and dilations must be at least 1";
    if (p.pad_begin[i] < 0) return "pads must not be negative";
    if (p.out_size[i] < 1) return "the pads leave no output";
    const double full = 1.0 * p.in_size[i] * p.stride[i] + 1.0 * p.kernel[i] * p.dilation[i];
    if (full > kMaxExtent || p.pad_begin[i] > kMaxExtent || p.out_size[i] > kMaxExtent) {
      return "an axis of 2^29 positions or more is too large";
    }
  }
  if (!fits({p.batch, p.in_channels, p.in_size[0], p.in_size[1], p.in_size[2]}) ||
      !fits({p.batch, p.out_channels, p.out_size[0], p.out_size[1], p.out_size[2]}) ||
      !fits({p.in_channels, p.out_channels / p.groups, p.kernel[0], p.kernel[1], p.kernel[2]})) {
    return "a tensor of 2^31 elements or more is too large: split the batch, or use the crop strategy";
  }
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  problem = {p.is_float16 != 0, narrow(p.batch), narrow(p.groups), narrow(p.in_channels / p.groups),
             narrow(p.out_channels / p.groups), 1, 1, 1, {}};
  for (int i = 0; i < 3; ++i) {
    const int stride = narrow(p.stride[i]), dilation = narrow(p.dilation[i]), out = narrow(p.out_size[i]);
    const int divisor = common_divisor(stride, dilation);
    problem.axis[i] = {narrow(p.in_size[i]), narrow(p.kernel[i]), stride, dilation, narrow(p.pad_begin[i]), out,
                       stride < out ? stride : out, stride / divisor, dilation / divisor};
    problem.in_volume *= problem.axis[i].in;
    problem.out_volume *= out;
    problem.kernel_volume *= problem.axis[i].kernel;
  }
  return nullptr;
}

inline const char* validate(const CtpadProblem* raw, const void* x, const void* w, const void* y, Problem& problem) {
  if (const char* error = validate(raw, problem)) return error;
  return problem.batch && !(x && w && y) ? "x, w and y must not be null" : nullptr;
}

}  // namespace ctpad
