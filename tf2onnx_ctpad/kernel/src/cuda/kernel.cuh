// The CUDA kernel: an implicit GEMM of [output channels] x [taps * input channels] x [positions], for two phases that
// are neighbours along x. They share their inputs, and their outputs are stored side by side.
//
// A block owns its outputs, so there are no atomics. It streams slabs of kDepth input channels through double-buffered
// shared memory, fetching the next slab into registers while it multiplies this one.
//
// There is no launch syntax here, so that the tests can run this same source on a CPU.
#pragma once

#include "cuda/memory.cuh"
#include "cuda/plan.h"

namespace ctpad {

// What problem.h's phase_of gives, but for `outputs`, and with no division.
__device__ __forceinline__ Phase planned_phase(const Axis& axis, const AxisPlan& plan, int r) {
  Division reach = plan.stride(r + axis.pad);
  int tap = axis.dilation == 1 ? reach.remainder : 0;
  if (axis.dilation == 1) reach.remainder = 0;
#pragma unroll 1
  for (; reach.remainder && tap < axis.kernel && tap < axis.tap_step; ++tap) {
    reach = {reach.quotient - plan.dilation.quotient, reach.remainder - plan.dilation.remainder};
    if (reach.remainder < 0) reach = {reach.quotient - 1, reach.remainder + axis.stride};
  }
  if (reach.remainder || tap >= axis.kernel || r >= axis.phases) return {};
  return {0, plan.tap_step(axis.kernel - tap - 1).quotient + 1, tap, reach.quotient};
}

__device__ __forceinline__ bool inside(int index, int size) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(size);
}

// The part of the problem that one block has.
struct Share {
  int r[3];  // along x, that of the even phase
  int first_row, first_column, group;
};

template <typename Shape>
__device__ __forceinline__ Share share_of(const Plan& plan, int block) {
  // Phases vary fastest: they read the same inputs, which then meet in the cache.
  const Division x = plan.axis[2].phases(block), y = plan.axis[1].phases(x.quotient),
                 z = plan.axis[0].phases(y.quotient);
  const Division row = plan.row_tiles(z.quotient), column = plan.column_tiles(row.quotient);
  return {{z.remainder, y.remainder, 2 * x.remainder},
          row.remainder * Shape::rows,
          column.remainder * Shape::columns,
          column.quotient};
}

// Where each of a block's columns reads and writes. This is worked out once, and kept out of the registers.
template <typename Shape>
struct Columns {
  int4 sources[Shape::columns];  // the position along the three axes, and its image's first element
  int2 targets[Shape::columns];  // the even phase's output in the first row, and how many of the two phases exist

  __device__ __forceinline__ void fill(const Plan& plan, const Share& share, int thread) {
    const Problem& p = plan.p;
#pragma unroll 1
    for (int column = thread; column < Shape::columns; column += Shape::threads) {
      const Division x = plan.axis[2].outputs(share.first_column + column);
      const Division y = plan.axis[1].outputs(x.quotient), z = plan.axis[0].outputs(y.quotient);
      const int out_z = z.remainder * p.axis[0].stride + share.r[0],
                out_y = y.remainder * p.axis[1].stride + share.r[1];
      const int out_x = x.remainder * p.axis[2].stride + share.r[2];
      int4 source{INT32_MIN / 2, 0, 0, 0};  // outside the input, whatever the tap
      int2 target{0, 0};
      if (z.quotient < p.batch && out_z < p.axis[0].out && out_y < p.axis[1].out && out_x < p.axis[2].out) {
        const int image = z.quotient * p.groups + share.group;
        source = {z.remainder, y.remainder, x.remainder, image * p.in_channels * p.in_volume};
        target.x = image * p.out_channels * p.out_volume + (out_z * p.axis[1].out + out_y) * p.axis[2].out + out_x;
        target.y = share.r[2] + 1 < p.axis[2].phases && out_x + 1 < p.axis[2].out ? 2 : 1;
      }
      write_shared(true, sources, column, source);
      write_shared(true, targets, column, target);
    }
  }
};

template <typename Shape>
struct Slab {
  float4 inputs[kDepth * Shape::lanes];   // [channel][lane]: a thread's four columns are one vector
  float4 weights[Shape::weight_vectors];  // [phase][channel][row / 4]
};

// Walks through the slabs in the order of the sum, and holds the next one in registers.
template <typename T, typename Shape>
class Fetcher {
 public:
  int sides = 0;  // a bit for each phase that has a tap at this offset. 0 after the last offset

  __device__ __forceinline__ Fetcher(const Plan& plan, const Share& share, int thread)
      : plan_(plan),
        share_(share),
        thread_(thread),
        z_(planned_phase(plan.p.axis[0], plan.axis[0], share.r[0])),
        y_(planned_phase(plan.p.axis[1], plan.axis[1], share.r[1])),
        even_(planned_phase(plan.p.axis[2], plan.axis[2], share.r[2])),
        odd_(planned_phase(plan.p.axis[2], plan.axis[2], share.r[2] + 1)) {
    if (!y_.taps || !(even_.taps + odd_.taps)) tz_ = z_.taps;
  }

  __device__ __forceinline__ void fetch(int first_channel, const T* __restrict__ x, const float4* __restrict__ w) {
#pragma unroll
    for (int i = 0; i < Shape::input_fetches; ++i) {
      const int channel = first_channel + (thread_ + i * Shape::threads) / Shape::lanes;
      const unsigned plane = static_cast<unsigned>(channel) * plan_.p.in_volume;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        inputs_[i][j] = read_input(sources_[j] >= 0 && channel < plan_.p.in_channels, x, plane + sources_[j]);
      }
    }
#pragma unroll
    for (int i = 0; i < Shape::weight_fetches; ++i) {
      read_weights(rows_[i] >= 0, w, rows_[i] + first_channel * (plan_.packing.out_channels >> 2), weights_[i]);
    }
  }

  __device__ __forceinline__ void put(Slab<Shape>& slab) const {
#pragma unroll
    for (int i = 0; i < Shape::input_fetches; ++i) {
      const float4 vector{widen(inputs_[i][0]), widen(inputs_[i][1]), widen(inputs_[i][2]), widen(inputs_[i][3])};
      write_shared(true, slab.inputs, thread_ + i * Shape::threads, vector);
    }
#pragma unroll
    for (int i = 0; i < Shape::weight_fetches; ++i) {
      const int slot = thread_ + i * Shape::threads;
      write_shared(Shape::weight_vectors % Shape::threads == 0 || slot < Shape::weight_vectors, slab.weights, slot,
                   weights_[i]);
    }
  }

  // Moves on to the next input offset.
  __device__ __forceinline__ void aim(const Columns<Shape>& columns) {
    const Axis &az = plan_.p.axis[0], &ay = plan_.p.axis[1], &ax = plan_.p.axis[2];
    if (tz_ == z_.taps) {
      sides = 0;
      for (int& source : sources_) source = -1;
      for (int& row : rows_) row = -1;
      return;
    }
    const PairStep step = walk_.next(ax, even_, odd_);
    const int dz = z_.offset - tz_ * az.offset_step, dy = y_.offset - ty_ * ay.offset_step;
    const int tap_row =
        (share_.group * az.kernel + z_.first_tap + tz_ * az.tap_step) * ay.kernel + y_.first_tap + ty_ * ay.tap_step;
    sides = (step.tap[0] >= 0) + 2 * (step.tap[1] >= 0);
    if (walk_.is_over(even_, odd_)) {
      walk_ = {};
      if (++ty_ == y_.taps) ty_ = 0, ++tz_;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int4 at = read_shared(columns.sources[thread_ % Shape::lanes + j * Shape::lanes]);
      const int iz = at.x + dz, iy = at.y + dy, ix = at.z + step.offset;
      const bool exists = inside(iz, az.in) & inside(iy, ay.in) & inside(ix, ax.in);
      sources_[j] = exists ? at.w + (iz * ay.in + iy) * ax.in + ix : -1;
    }
    const int row_vectors = plan_.packing.out_channels >> 2;
#pragma unroll
    for (int i = 0; i < Shape::weight_fetches; ++i) {
      constexpr unsigned kRowVectors = Shape::rows / 4;
      const unsigned slot = thread_ + i * Shape::threads;
      const int tap = slot < kDepth * kRowVectors ? step.tap[0] : step.tap[1];
      const int channel = slot / kRowVectors % kDepth, vector = (share_.first_row >> 2) + slot % kRowVectors;
      const bool exists = slot < Shape::weight_vectors && tap >= 0 && vector < row_vectors;
      rows_[i] =
          exists ? ((tap_row * ax.kernel + tap) * plan_.packing.in_channels + channel) * row_vectors + vector : -1;
    }
  }

 private:
  const Plan& plan_;
  const Share& share_;
  const unsigned thread_;
  int tz_ = 0, ty_ = 0;
  const Phase z_, y_, even_, odd_;
  PairWalk walk_;
  int sources_[4], rows_[Shape::weight_fetches];  // indices for the first channel, or -1
  T inputs_[Shape::input_fetches][4];
  float4 weights_[Shape::weight_fetches] = {};
};

template <typename Shape>
__device__ __forceinline__ void multiply(const Slab<Shape>& slab, int side, unsigned thread,
                                         float (&sum)[Shape::thread_rows][4]) {
  const int lane = thread % Shape::lanes, first_vector = thread / Shape::lanes * (Shape::thread_rows / 4);
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    const float4 x = read_shared(slab.inputs[k * Shape::lanes + lane]);
    const float inputs[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (int vector = 0; vector < Shape::thread_rows / 4; ++vector) {
      const float4 w = read_shared(slab.weights[(side * kDepth + k) * (Shape::rows / 4) + first_vector + vector]);
      const float weights[4] = {w.x, w.y, w.z, w.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) sum[4 * vector + i][j] = fmaf(inputs[j], weights[i], sum[4 * vector + i][j]);
      }
    }
  }
}

template <typename T>
__device__ __forceinline__ void store_pair(T* target, int count, float even, float odd) {
  Pair<T> pair;
  narrow(even == even ? even : __uint_as_float(kNanBits), pair.even);
  narrow(odd == odd ? odd : __uint_as_float(kNanBits), pair.odd);
  const bool is_whole = count == 2 && reinterpret_cast<uintptr_t>(target) % sizeof pair == 0;
  write_output(is_whole, reinterpret_cast<Pair<T>*>(target), pair);
  write_output(!is_whole && count > 0, target, pair.even);
  write_output(!is_whole && count > 1, target + 1, pair.odd);
}

template <typename T, typename Shape>
__global__ void __launch_bounds__(Shape::threads, 2)
    conv_transpose(const Plan plan, const T* __restrict__ x, const float4* __restrict__ w, const T* __restrict__ bias,
                   T* __restrict__ y) {
  __shared__ Slab<Shape> slabs[2];
  __shared__ Columns<Shape> columns;
  const Problem& p = plan.p;
  const unsigned thread = threadIdx.x;
  const Share share = share_of<Shape>(plan, blockIdx.x);
  const int first_row = share.first_row + thread / Shape::lanes * Shape::thread_rows;
  columns.fill(plan, share, thread);

  float sum[2][Shape::thread_rows][4];
#pragma unroll
  for (int i = 0; i < Shape::thread_rows; ++i) {
    const bool exists = bias && first_row + i < p.out_channels;
    const float start = exists ? widen(bias[share.group * p.out_channels + first_row + i]) : 0.0f;
#pragma unroll
    for (int j = 0; j < 4; ++j) sum[0][i][j] = sum[1][i][j] = start;
  }
  __syncthreads();

  Fetcher<T, Shape> fetcher(plan, share, thread);
  int buffer = 0, waiting = 0;  // the phases that the slab in that buffer is for
#pragma unroll 1
  do {
    fetcher.aim(columns);
    const int channels = fetcher.sides ? p.in_channels : 1;  // one more turn multiplies the last slab
#pragma unroll 1
    for (int channel = 0; channel < channels; channel += kDepth) {
      fetcher.fetch(channel, x, w);
      if (waiting & 1) multiply(slabs[buffer], 0, thread, sum[0]);
      if (waiting & 2) multiply(slabs[buffer], 1, thread, sum[1]);
      buffer ^= 1;  // the other one was last read before the previous barrier
      fetcher.put(slabs[buffer]);
      waiting = fetcher.sides;
      __syncthreads();
    }
  } while (fetcher.sides);

#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int2 target = read_shared(columns.targets[thread % Shape::lanes + j * Shape::lanes]);
#pragma unroll
    for (int i = 0; i < Shape::thread_rows; ++i) {
      const bool exists = first_row + i < p.out_channels;
      store_pair(y + target.x + (exists ? first_row + i : 0) * p.out_volume, exists ? target.y : 0, sum[0][i][j],
                 sum[1][i][j]);
    }
  }
}

}  // namespace ctpad
