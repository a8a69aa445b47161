// The CUDA kernel: for each phase, an implicit GEMM of [output channels] x [taps * input channels] x [positions].
//
// A block owns one tile of one phase's outputs, so there are no atomics. It streams slabs of kDepth input channels
// through double-buffered shared memory, fetching the next slab into registers while it multiplies this one. Threads
// that are neighbours take neighbouring positions, which coalesces the loads and keeps shared memory free of conflicts.
//
// There is no launch syntax here, so that the tests can run this same source on a CPU.
#pragma once

#include "common/problem.h"

namespace ctpad {

constexpr int kThreads = 256;
constexpr int kDepth = 8;

// A block computes Rows channels at Columns positions, and a thread ThreadRows x ThreadColumns of them in registers.
template <int Rows, int Columns, int ThreadRows, int ThreadColumns>
struct Tile {
  static constexpr int rows = Rows, columns = Columns, thread_rows = ThreadRows, thread_columns = ThreadColumns;
  static constexpr int lanes = Columns / ThreadColumns;
  // Fetching a slab: each thread takes `fetch_columns` positions of every `fetch_step`th channel.
  static constexpr int fetch_columns = Columns > kThreads ? Columns / kThreads : 1;
  static constexpr int fetch_step = Columns < kThreads ? kThreads / Columns : 1;
  static constexpr int fetch_rows = kDepth / fetch_step;
  static constexpr int fetch_weights = (Rows * kDepth + kThreads - 1) / kThreads;
  static_assert(lanes * (Rows / ThreadRows) == kThreads, "the threads must cover the tile exactly");
};

struct Grid {
  int phases, row_tiles, column_tiles;
  int64_t blocks;
};

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ float widen(__half value) { return __half2float(value); }
__device__ __forceinline__ void store(float* target, float value) { *target = value; }
__device__ __forceinline__ void store(__half* target, float value) { *target = __float2half_rn(value); }

struct Position {
  int image, z, y, x;
};

__device__ __forceinline__ Position position_of(int column, const Phase& z, const Phase& y, const Phase& x) {
  const int row = column / x.outputs, plane = row / y.outputs;
  return {plane / z.outputs, plane % z.outputs, row % y.outputs, column % x.outputs};
}

__device__ __forceinline__ bool inside(int index, int size) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(size);
}

template <typename T, typename Shape>
__global__ void __launch_bounds__(kThreads)
    conv_transpose(const Problem p, const Grid grid, const T* __restrict__ x, const T* __restrict__ w,
                   const T* __restrict__ bias, T* __restrict__ y) {
  __shared__ __align__(16) float slab_x[2][kDepth][Shape::columns];
  __shared__ __align__(16) float slab_w[2][kDepth][Shape::rows];

  // Phases vary fastest: they read the same inputs and write interleaved outputs, which then meet in the cache.
  int block = blockIdx.x;
  const int phase = block % grid.phases;
  block /= grid.phases;
  const int first_row = block % grid.row_tiles * Shape::rows;
  block /= grid.row_tiles;
  const int first_column = block % grid.column_tiles * Shape::columns;
  const int group = block / grid.column_tiles;

  const Axis az = p.axis[0], ay = p.axis[1], ax = p.axis[2];
  const int rx = phase % ax.phases, ry = phase / ax.phases % ay.phases, rz = phase / ax.phases / ay.phases;
  const Phase pz = phase_of(az, rz), py = phase_of(ay, ry), px = phase_of(ax, rx);
  const int columns = p.batch * pz.outputs * py.outputs * px.outputs;
  if (first_column >= columns) return;  // the whole block: later phases can be shorter

  const int thread = threadIdx.x;
  const int lane = thread % Shape::lanes, own_row = thread / Shape::lanes * Shape::thread_rows;
  const int fetch_column = thread % Shape::columns, fetch_row = thread / Shape::columns;

  float sum[Shape::thread_rows][Shape::thread_columns];
#pragma unroll
  for (int i = 0; i < Shape::thread_rows; ++i) {
    const int row = first_row + own_row + i;
    const float start = bias && row < p.out_channels ? widen(bias[group * p.out_channels + row]) : 0.0f;
#pragma unroll
    for (int j = 0; j < Shape::thread_columns; ++j) sum[i][j] = start;
  }

  Position source[Shape::fetch_columns];
#pragma unroll
  for (int j = 0; j < Shape::fetch_columns; ++j) {
    source[j] = position_of(first_column + fetch_column + j * kThreads, pz, py, px);
  }

  float next_x[Shape::fetch_columns][Shape::fetch_rows], next_w[Shape::fetch_weights];
  int tz = 0, ty = 0, tx = 0, channel = 0;  // of the slab to fetch next

  const auto fetch = [&] {
#pragma unroll
    for (int j = 0; j < Shape::fetch_columns; ++j) {
      const int iz = source[j].z + pz.offset - tz * az.offset_step, iy = source[j].y + py.offset - ty * ay.offset_step;
      const int ix = source[j].x + px.offset - tx * ax.offset_step;
      const bool exists = source[j].image < p.batch && inside(iz, az.in) && inside(iy, ay.in) && inside(ix, ax.in);
      const int base = exists ? (source[j].image * p.groups + group) * p.in_channels * p.in_volume +
                                    (iz * ay.in + iy) * ax.in + ix
                              : 0;
#pragma unroll
      for (int i = 0; i < Shape::fetch_rows; ++i) {
        const int c = channel + fetch_row + i * Shape::fetch_step;
        next_x[j][i] = exists && c < p.in_channels ? widen(x[base + c * p.in_volume]) : 0.0f;
      }
    }
    const int tap = ((pz.first_tap + tz * az.tap_step) * ay.kernel + py.first_tap + ty * ay.tap_step) * ax.kernel +
                    px.first_tap + tx * ax.tap_step;
#pragma unroll
    for (int i = 0; i < Shape::fetch_weights; ++i) {
      const int slot = thread + i * kThreads, row = first_row + slot % Shape::rows, c = channel + slot / Shape::rows;
      const bool exists = slot < kDepth * Shape::rows && row < p.out_channels && c < p.in_channels;
      // Past the last channel the product is +0 * -0, and adding -0 leaves every sum as it is, even a sum of -0.
      next_w[i] =
          exists ? widen(w[((group * p.in_channels + c) * p.out_channels + row) * p.kernel_volume + tap]) : -0.0f;
    }
    if ((channel += kDepth) >= p.in_channels) {
      channel = 0;
      if (++tx == px.taps) {
        tx = 0;
        if (++ty == py.taps) ty = 0, ++tz;
      }
    }
  };

  const int slabs = pz.taps * py.taps * px.taps * divide_up(p.in_channels, kDepth);
  if (slabs) fetch();
  for (int slab = 0; slab < slabs; ++slab) {
    const int side = slab & 1;
#pragma unroll
    for (int j = 0; j < Shape::fetch_columns; ++j) {
#pragma unroll
      for (int i = 0; i < Shape::fetch_rows; ++i) {
        slab_x[side][fetch_row + i * Shape::fetch_step][fetch_column + j * kThreads] = next_x[j][i];
      }
    }
#pragma unroll
    for (int i = 0; i < Shape::fetch_weights; ++i) {
      const int slot = thread + i * kThreads;
      if (slot < kDepth * Shape::rows) slab_w[side][slot / Shape::rows][slot % Shape::rows] = next_w[i];
    }
    // One barrier is enough: this side is next written only after the following slab's barrier.
    __syncthreads();
    if (slab + 1 < slabs) fetch();

#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      float inputs[Shape::thread_columns];
#pragma unroll
      for (int j = 0; j < Shape::thread_columns; ++j) inputs[j] = slab_x[side][k][lane + j * Shape::lanes];
#pragma unroll
      for (int i = 0; i < Shape::thread_rows; ++i) {
        const float weight = slab_w[side][k][own_row + i];
#pragma unroll
        for (int j = 0; j < Shape::thread_columns; ++j) sum[i][j] = fmaf(inputs[j], weight, sum[i][j]);
      }
    }
  }

#pragma unroll
  for (int j = 0; j < Shape::thread_columns; ++j) {
    const int column = first_column + lane + j * Shape::lanes;
    if (column >= columns) continue;
    const Position at = position_of(column, pz, py, px);
    const int base = (at.image * p.groups + group) * p.out_channels * p.out_volume +
                     ((at.z * az.stride + rz) * ay.out + at.y * ay.stride + ry) * ax.out + at.x * ax.stride + rx;
#pragma unroll
    for (int i = 0; i < Shape::thread_rows; ++i) {
      const int row = first_row + own_row + i;
      const float value = sum[i][j] == sum[i][j] ? sum[i][j] : __uint_as_float(kNanBits);
      if (row < p.out_channels) store(y + base + row * p.out_volume, value);
    }
  }
}

template <typename Shape>
Grid grid_of(const Problem& p) {
  int phases = 1, columns = p.batch;
  for (const Axis& axis : p.axis) {
    phases *= axis.phases;
    columns *= divide_up(axis.out, axis.stride);
  }
  Grid grid{phases, divide_up(p.out_channels, Shape::rows), divide_up(columns, Shape::columns), 0};
  grid.blocks = int64_t{grid.phases} * grid.row_tiles * grid.column_tiles * p.groups;
  return grid;
}

using LargeTile = Tile<64, 256, 8, 8>;
using MediumTile = Tile<32, 256, 8, 4>;
using NarrowTile = Tile<16, 512, 8, 4>;
using SmallTile = Tile<32, 64, 4, 2>;
enum TileChoice { kLarge, kMedium, kNarrow, kSmall, kTileChoices };

// The largest tile that the channels fill and that still gives a large GPU's multiprocessors a block or two each.
inline TileChoice choose_tile(const Problem& p) {
  constexpr int kEnoughBlocks = 200;
  if (p.out_channels > 32 && grid_of<LargeTile>(p).blocks >= kEnoughBlocks) return kLarge;
  if (p.out_channels > 16 && grid_of<MediumTile>(p).blocks >= kEnoughBlocks) return kMedium;
  return p.out_channels <= 16 && grid_of<NarrowTile>(p).blocks >= kEnoughBlocks / 2 ? kNarrow : kSmall;
}

// `launch(kernel, blocks, arguments...)` runs a kernel on `blocks` blocks of kThreads, and returns an error or null.
template <typename T, typename Shape, typename Launch>
const char* launch_tile(const Problem& p, const void* x, const void* w, const void* bias, void* y, Launch& launch) {
  const Grid grid = grid_of<Shape>(p);
  if (grid.blocks > INT32_MAX) return "the layer needs too many thread blocks";
  return launch(conv_transpose<T, Shape>, static_cast<unsigned>(grid.blocks), p, grid, static_cast<const T*>(x),
                static_cast<const T*>(w), static_cast<const T*>(bias), static_cast<T*>(y));
}

template <typename Launch>
const char* dispatch(const Problem& p, TileChoice tile, const void* x, const void* w, const void* bias, void* y,
                     Launch launch) {
  if (p.batch == 0) return nullptr;
  const auto with = [&](auto shape) {
    using Shape = decltype(shape);
    return p.is_float16 ? launch_tile<__half, Shape>(p, x, w, bias, y, launch)
                        : launch_tile<float, Shape>(p, x, w, bias, y, launch);
  };
  switch (tile) {
    case kLarge: return with(LargeTile{});
    case kMedium: return with(MediumTile{});
    case kNarrow: return with(NarrowTile{});
    default: return with(SmallTile{});
  }
}

}  // namespace ctpad
