#include "cpu/kernel.h"

#include "cpu/patches.h"
#include "cpu/strips.h"

namespace ctpad {
namespace {

constexpr int kLine = 16;  // floats in a cache line, and in the widest vector

float* on_a_line(float* address) { return address + -reinterpret_cast<uintptr_t>(address) / sizeof(float) % kLine; }

template <typename T>
void pack(const Problem& p, int width, const T* w, float* packed) {
  const size_t blocks = divide_up(p.out_channels, width), tap_size = size_t{1} * width * p.in_channels;
  for (size_t group = 0; group < static_cast<size_t>(p.groups); ++group) {
    for (size_t c = 0; c < static_cast<size_t>(p.in_channels); ++c) {
      for (int row = 0; row < p.out_channels; ++row) {
        float* target = packed + (group * blocks + row / width) * p.kernel_volume * tap_size + c * width + row % width;
        for (int tap = 0; tap < p.kernel_volume; ++tap) target[tap * tap_size] = to_float(*w++);
      }
    }
  }
}

template <typename T>
const float* padded_input(const Problem& p, const PaddedGrid& grid, const T* x, const ParallelFor& parallel_for) {
  // Kept between runs: faulting in fresh pages each time would cost as much as a small layer.
  thread_local std::vector<float> scratch;
  const ptrdiff_t planes = ptrdiff_t{p.batch} * p.groups * p.in_channels;
  // The extra planes are for positions in the border, whose sums are computed and then dropped.
  const size_t needed = grid.margin + kLine + (planes + 2) * grid.plane + kRun;
  if (scratch.size() < needed) scratch.resize(needed);
  float* const padded = on_a_line(scratch.data() + grid.margin);
  std::fill(scratch.data(), padded, 0.0f);
  const ptrdiff_t planes_per_task = 1 + 32768 / grid.plane;
  parallel_for((planes + planes_per_task - 1) / planes_per_task, [&](size_t task) {
    for (ptrdiff_t i = task * planes_per_task; i < std::min<ptrdiff_t>(planes, (task + 1) * planes_per_task); ++i) {
      copy_padded(p, grid, x + i * p.in_volume, padded + i * grid.plane);
    }
  });
  return padded;
}

int strip_width(const Problem& p, const Path& path) {
  // A last block of one or two rows is slow, which counts when there are few blocks.
  if (p.out_channels <= 32 && p.out_channels % path.strip_rows && p.out_channels % 4 == 0) return 4;
  return std::min(path.strip_rows, p.out_channels);
}

template <typename T>
void run(const Problem& p, const Tensors& tensors, PackedWeights& packed, const Path& path, Tiling tiling,
         const ParallelFor& parallel_for) {
  const PaddedGrid grid(p);
  const int width = tiling == Tiling::kPatches ? path.patch_width : strip_width(p, path);
  const float* const weights = packed.in_blocks_of(width, p, tensors.w);
  const float* const padded = padded_input(p, grid, static_cast<const T*>(tensors.x), parallel_for);
  const Job<T> job{
      p, grid, path, padded, weights, width, static_cast<const T*>(tensors.bias), static_cast<T*>(tensors.y)};
  tiling == Tiling::kPatches ? run_patches(job, parallel_for) : run_strips(job, parallel_for);
}

}  // namespace

const float* PackedWeights::in_blocks_of(int width, const Problem& p, const void* w) {
  const std::lock_guard<std::mutex> lock(mutex_);
  std::vector<float>& packed = by_width_[width];
  if (packed.empty()) {
    packed.resize(size_t{1} * p.groups * divide_up(p.out_channels, width) * width * p.kernel_volume * p.in_channels +
                  kLine);
    float* const start = on_a_line(packed.data());
    p.is_float16 ? pack(p, width, static_cast<const Float16*>(w), start)
                 : pack(p, width, static_cast<const float*>(w), start);
  }
  return on_a_line(packed.data());
}

// By the multiply-adds that each would spend on one image, with those for the border and for empty lanes.
Tiling best_tiling(const Problem& p, const Path& path) {
  const PaddedGrid grid(p);
  double positions = 1, phases = 1;
  for (int i = 0; i < 3; ++i) positions *= grid.phases[i][0].outputs, phases *= p.axis[i].phases;
  const double depth = std::max(1.0, 1.0 * p.in_channels * p.kernel_volume / phases);
  const double strips = 1.0 * divide_up(static_cast<int>(Course(grid, path.vector).positions), path.vector) *
                        path.vector * p.out_channels;
  const double patches = positions * divide_up(p.out_channels, path.patch_width) * path.patch_width;
  // A patch stores its outputs one by one, which costs about as much as this many multiply-adds each.
  const double storing = 4.0 * path.vector;
  return patches * (1 + storing / depth) < strips ? Tiling::kPatches : Tiling::kStrips;
}

void run_on_cpu(const Problem& p, const Tensors& tensors, PackedWeights& packed, const Path& path, Tiling tiling,
                const ParallelFor& parallel_for) {
  if (p.batch) (p.is_float16 ? run<Float16> : run<float>)(p, tensors, packed, path, tiling, parallel_for);
}

}  // namespace ctpad

const char* ctpad_cpu_run(const CtpadProblem* raw, const void* x, const void* w, const void* bias, void* y,
                          int portable) {
  using namespace ctpad;
  Problem problem;
  if (const char* error = validate(raw, x, w, y, problem)) return error;
  const auto in_turn = [](size_t count, const std::function<void(size_t)>& task) {
    for (size_t i = 0; i < count; ++i) task(i);
  };
  try {
    const Path& path = portable ? usable_paths().back() : usable_paths().front();
    PackedWeights packed;
    if (problem.batch) run_on_cpu(problem, {x, w, bias, y}, packed, path, best_tiling(problem, path), in_turn);
  } catch (const std::exception&) {
    return "there is not enough memory for the padded input";
  }
  return nullptr;
}
