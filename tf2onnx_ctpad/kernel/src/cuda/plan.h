// All that the host can work out for the CUDA kernel: the tile, the grid, and a multiplier for every division.
#pragma once

#include "common/problem.h"

namespace ctpad {

constexpr int kDepth = 8;  // input channels in one slab

// A block computes Rows output channels of two phases at 4 * Lanes columns. A thread has ThreadRows of those channels,
// and the four columns lane, lane + Lanes, and so on.
template <int Rows, int ThreadRows, int Lanes>
struct Tile {
  static constexpr int rows = Rows, thread_rows = ThreadRows, lanes = Lanes, columns = 4 * Lanes;
  static constexpr int threads = Lanes * Rows / ThreadRows;
  // The vectors of four in a slab, and how many of them each thread fetches.
  static constexpr int weight_vectors = 2 * kDepth * Rows / 4;
  static constexpr int input_fetches = kDepth * Lanes / threads;
  static constexpr int weight_fetches = (weight_vectors + threads - 1) / threads;
  static_assert(threads % 32 == 0 && columns % 32 == 0 && input_fetches * threads == kDepth * Lanes);
};

using LargeTile = Tile<64, 8, 32>;
using MediumTile = Tile<32, 8, 32>;
using NarrowTile = Tile<16, 4, 64>;
using FewTile = Tile<4, 4, 64>;  // for the last layer of a generator
using SmallTile = Tile<32, 4, 16>;
using TinyTile = Tile<16, 4, 8>;  // one warp, for the first
enum TileChoice { kLarge, kMedium, kNarrow, kFew, kSmall, kTiny, kTileChoices };

struct Division {
  int quotient, remainder;
};

// Divides numbers below 2^31 with a multiplication and a shift.
struct Divider {
  int divisor = 1, shift = 0;
  uint32_t multiplier = 1;

  Divider() = default;
  explicit Divider(int value) : divisor(value) {
    while ((int64_t{1} << shift) < divisor) ++shift;
    multiplier = static_cast<uint32_t>((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1);
  }

  CTPAD_SHARED Division operator()(int value) const {
    const uint32_t high = static_cast<uint32_t>(uint64_t{multiplier} * static_cast<uint32_t>(value) >> 32);
    const int quotient = static_cast<int>((high + value) >> shift);
    return {quotient, value - quotient * divisor};
  }
};

struct AxisPlan {
  Divider stride, tap_step;
  Divider phases;   // along x, pairs of them
  Divider outputs;  // of the first phase, which is the longest
  Division dilation;  // by the stride
};

// Packed weights are float32, as [group][tap][input channel][output channel], with both channel counts rounded up.
struct Packing {
  int in_channels, out_channels;
  int64_t elements;

  explicit Packing(const Problem& p)
      : in_channels(divide_up(p.in_channels, kDepth) * kDepth), out_channels(divide_up(p.out_channels, 4) * 4),
        elements(int64_t{p.groups} * p.kernel_volume * in_channels * out_channels) {}
};

struct Plan {
  Problem p;
  Packing packing;
  AxisPlan axis[3];
  Divider row_tiles, column_tiles;
  int columns;
  int64_t blocks;
};

template <typename Shape>
Plan plan_of(const Problem& p) {
  Plan plan{p, Packing(p), {}, {}, {}, p.batch, p.groups};
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = p.axis[i];
    const Divider stride(axis.stride), phases(divide_up(axis.phases, i == 2 ? 2 : 1));
    const Divider outputs(divide_up(axis.out, axis.stride));
    plan.axis[i] = {stride, Divider(axis.tap_step), phases, outputs, stride(axis.dilation)};
    plan.columns *= outputs.divisor;
    plan.blocks *= phases.divisor;
  }
  plan.row_tiles = Divider(divide_up(p.out_channels, Shape::rows));
  plan.column_tiles = Divider(divide_up(plan.columns, Shape::columns));
  plan.blocks *= int64_t{plan.row_tiles.divisor} * plan.column_tiles.divisor;
  return plan;
}

// The largest tile that the channels fill and that still gives each multiprocessor of a large GPU a block or two.
inline TileChoice choose_tile(const Problem& p) {
  constexpr int kEnoughBlocks = 200;
  if (p.out_channels <= FewTile::rows) return kFew;
  if (p.out_channels > 32 && plan_of<LargeTile>(p).blocks >= kEnoughBlocks) return kLarge;
  if (p.out_channels > 16 && plan_of<MediumTile>(p).blocks >= kEnoughBlocks) return kMedium;
  if (p.out_channels <= 16) return plan_of<NarrowTile>(p).blocks >= kEnoughBlocks / 2 ? kNarrow : kTiny;
  return plan_of<SmallTile>(p).blocks >= kEnoughBlocks / 2 ? kSmall : kTiny;
}

}  // namespace ctpad
