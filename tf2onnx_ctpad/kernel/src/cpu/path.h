// What an instruction set offers the CPU kernel: two ways to compute the sum of problem.h for a tile of outputs.
#pragma once

#include <cstddef>
#include <vector>

namespace ctpad {

constexpr int kRun = 192;       // positions in one strip; a multiple of every tile's width
constexpr int kMostRows = 8;    // output channels in one strip
constexpr int kFewRows = 3;     // with no more than these, a strip takes two phases, which share their inputs
constexpr int kPatch = 6;       // positions in one patch
constexpr int kWidestPatch = 64;  // in output channels

// One offset into the padded input, with the tap that each of two phases has there, or -1.
struct Step {
  ptrdiff_t input;
  int tap[2];
};

// Vectors run along consecutive positions.
struct Strip {
  const float* input;        // the first channel of the padded input
  const ptrdiff_t* vectors;  // where each vector of positions starts in it
  const float* weights;  // [tap][input channel][width]
  const float* bias;     // [rows]
  const Step *steps, *steps_end;
  ptrdiff_t plane;  // between input channels
  int in_channels, width, rows;
  int count;  // positions; up to a vector more may be read and written
};
using StripSums = float[kMostRows][kRun];

// Vectors run along output channels, so that a small image fills them. This adds some channels of one tap.
struct Patch {
  const float* input;
  const ptrdiff_t* positions;  // [count], as offsets from `input`
  const float* weights;        // [input channel][patch_width]
  const float* upcoming;       // weights to fetch into the cache meanwhile, as many as those
  ptrdiff_t plane;
  int in_channels, count;
};

struct Path {
  const char* name;
  int vector, strip_rows, patch_width;
  void (*strip)(const Strip&, StripSums* one);
  void (*paired_strip)(const Strip&, StripSums* two);
  void (*interleave)(const float* even, const float* odd, float* target, ptrdiff_t pairs);
  void (*patch)(const Patch&, float* sums);  // [count][patch_width]
};

// Those that this processor can run, the fastest first and the portable one last. All give the same bits.
const std::vector<Path>& usable_paths();

}  // namespace ctpad
