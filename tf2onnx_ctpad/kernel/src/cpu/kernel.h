// The CPU kernel. Its functions throw std::bad_alloc or std::length_error when scratch memory cannot be had.
#pragma once

#include <functional>
#include <vector>

#include "common/problem.h"

namespace ctpad {

// Calls task(i) for every i < count, on any threads, and returns when all are done.
using ParallelFor = std::function<void(size_t count, const std::function<void(size_t)>& task)>;

// The weights in the order that the inner loop reads. It does not depend on the input's size, so it can be kept.
std::vector<float> pack_weights(const Problem& problem, const void* w);

void run_on_cpu(const Problem& problem, const void* x, const std::vector<float>& packed_weights, const void* bias,
                void* y, const ParallelFor& parallel_for, bool portable = false);

}  // namespace ctpad
