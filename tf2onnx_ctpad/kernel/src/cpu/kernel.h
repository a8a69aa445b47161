// The CPU kernel. Its functions throw std::bad_alloc or std::length_error when scratch memory cannot be had.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "common/problem.h"
#include "cpu/path.h"

namespace ctpad {

// Calls task(i) for every i < count, on any threads, and returns when all are done.
using ParallelFor = std::function<void(size_t count, const std::function<void(size_t)>& task)>;

// One set of weights, in each order that a run has needed so far. Several threads may share it.
class PackedWeights {
 public:
  // [group][block of `width` output channels][tap][input channel][width]
  const float* in_blocks_of(int width, const Problem& problem, const void* w);

 private:
  std::mutex mutex_;
  std::map<int, std::vector<float>> by_width_;
};

enum class Tiling { kStrips, kPatches };
Tiling best_tiling(const Problem& problem, const Path& path);

struct Tensors {
  const void *x, *w, *bias;
  void* y;
};

void run_on_cpu(const Problem& problem, const Tensors& tensors, PackedWeights& packed, const Path& path, Tiling tiling,
                const ParallelFor& parallel_for);

}  // namespace ctpad
