// The input is copied once into a grid with a border of zeros. Every tap is then a fixed offset in that flat grid, so
// the inner loop runs along positions with no bounds check and no im2col, and each output is written exactly once.
#include "cpu/kernel.h"

#include <algorithm>
#include <stdexcept>

#include "cpu/tiles.h"

namespace ctpad {
namespace {

constexpr int kBlocksPerTask = 8;

// The padded input. The zeros after one row, plane or channel are also the zeros before the next.
struct PaddedGrid {
  ptrdiff_t pitch[3], step[3];
  ptrdiff_t plane, margin, positions;
  std::vector<Phase> phases[3];

  explicit PaddedGrid(const Problem& p) : plane(1), margin(0), positions(1) {
    for (int i = 2; i >= 0; --i) {
      const Axis& axis = p.axis[i];
      ptrdiff_t before = 0, reach = 0;
      for (int r = 0; r < axis.phases; ++r) {
        const Phase phase = phase_of(axis, r);
        phases[i].push_back(phase);
        before = std::max<ptrdiff_t>(before, phase.taps ? (phase.taps - 1) * axis.offset_step - phase.offset : 0);
        reach = std::max<ptrdiff_t>(reach, phase.outputs + std::max(phase.offset, 0));
      }
      pitch[i] = std::max(reach, axis.in + before);
      step[i] = plane;
      margin += before * step[i];
      positions += (phases[i][0].outputs - 1) * step[i];
      if (!fits({plane, pitch[i]})) throw std::length_error("the padded input is too large");
      plane *= pitch[i];
    }
    if (plane > 64) plane = (plane + 15) / 32 * 32 + 16;  // an odd number of cache lines, so channels do not collide
  }
};

template <typename T>
void copy_padded(const Problem& p, const PaddedGrid& grid, const T* source, float* target) {
  float* const end = target + grid.plane;
  float* written = target;
  for (int z = 0; z < p.axis[0].in; ++z) {
    for (int y = 0; y < p.axis[1].in; ++y, source += p.axis[2].in) {
      float* const row = target + z * grid.step[0] + y * grid.step[1];
      std::fill(written, row, 0.0f);
      written = std::transform(source, source + p.axis[2].in, row, [](T value) { return to_float(value); });
    }
  }
  std::fill(written, end, 0.0f);
}

// Each phase's taps, in the order of the sum.
struct TapTable {
  std::vector<TapOffsets> taps;
  std::vector<size_t> starts{0};

  TapTable(const Problem& p, const PaddedGrid& grid) {
    for (const Phase& z : grid.phases[0]) {
      for (const Phase& y : grid.phases[1]) {
        for (const Phase& x : grid.phases[2]) {
          const Phase* const phase[3] = {&z, &y, &x};
          for (int index = 0; index < z.taps * y.taps * x.taps; ++index) {
            const int t[3] = {index / x.taps / y.taps, index / x.taps % y.taps, index % x.taps};
            ptrdiff_t input = 0, tap = 0;
            for (int i = 0; i < 3; ++i) {
              input += (phase[i]->offset - t[i] * p.axis[i].offset_step) * grid.step[i];
              tap = tap * p.axis[i].kernel + phase[i]->first_tap + t[i] * p.axis[i].tap_step;
            }
            taps.push_back({input, tap * p.in_channels * kBlockRows});
          }
          starts.push_back(taps.size());
        }
      }
    }
  }
};

// Moves the sums of `count` grid positions from `first` on to their outputs, skipping the positions in the border.
// With a stride of 2 both phases of a row go together, so that the stores are contiguous.
template <typename T>
void scatter(const Problem& p, const PaddedGrid& grid, const int (&r)[3], ptrdiff_t first, int count, int rows,
             const Sums* sums, bool paired, T* y) {
  const Axis &ay = p.axis[1], &ax = p.axis[2];
  ptrdiff_t qx = first % grid.pitch[2], qy = first / grid.pitch[2] % grid.pitch[1], qz = first / grid.step[0];
  ptrdiff_t done = 0;
  const auto next_row = [&] {
    done += grid.pitch[2] - qx;
    qx = 0;
    if (++qy == grid.pitch[1]) qy = 0, ++qz;
  };
  for (; done < count; next_row()) {
    if (qz >= grid.phases[0][r[0]].outputs || qy >= grid.phases[1][r[1]].outputs) continue;
    const ptrdiff_t length = std::min(count - done, grid.phases[2][r[2]].outputs - qx);
    const ptrdiff_t pairs = paired ? std::max<ptrdiff_t>(std::min(length, grid.phases[2][1].outputs - qx), 0) : 0;
    const ptrdiff_t out_row = (qz * p.axis[0].stride + r[0]) * ay.out + qy * ay.stride + r[1];
    const ptrdiff_t start = out_row * ax.out + qx * ax.stride + r[2];
    for (int row = 0; row < rows && length > 0; ++row) {
      T* __restrict__ target = y + ptrdiff_t{row} * p.out_volume + start;
      const float *even = sums[0][row] + done, *odd = sums[1][row] + done;
      for (ptrdiff_t i = 0; i < pairs; ++i) assign(target[2 * i], even[i]), assign(target[2 * i + 1], odd[i]);
      for (ptrdiff_t i = pairs; i < length; ++i) assign(target[i * ax.stride], even[i]);
    }
  }
}

template <typename T>
void run(const Problem& p, const T* x, const float* weights, const T* bias, T* y, const ParallelFor& parallel_for,
         StripFunction compute) {
  const PaddedGrid grid(p);
  const TapTable table(p, grid);
  const ptrdiff_t images = ptrdiff_t{p.batch} * p.groups, planes = images * p.in_channels;

  // Kept between runs: faulting in fresh pages each time would cost as much as a small layer.
  thread_local std::vector<float> scratch;
  // The extra planes are for positions in the border, whose sums are computed and then dropped.
  const size_t needed = grid.margin + (planes + 2) * grid.plane + kRun;
  if (scratch.size() < needed) scratch.resize(needed);
  float* const padded = scratch.data() + grid.margin;
  std::fill(scratch.data(), padded, 0.0f);
  const ptrdiff_t planes_per_task = 1 + 32768 / grid.plane;
  parallel_for((planes + planes_per_task - 1) / planes_per_task, [&](size_t task) {
    for (ptrdiff_t i = task * planes_per_task; i < std::min<ptrdiff_t>(planes, (task + 1) * planes_per_task); ++i) {
      copy_padded(p, grid, x + i * p.in_volume, padded + i * grid.plane);
    }
  });

  const int blocks = divide_up(p.out_channels, kBlockRows), block_tasks = divide_up(blocks, kBlocksPerTask);
  const ptrdiff_t runs = (grid.positions + kRun - 1) / kRun;
  const ptrdiff_t block_size = ptrdiff_t{p.kernel_volume} * p.in_channels * kBlockRows;
  const int phases_y = p.axis[1].phases, phases_x = p.axis[2].phases;
  const bool paired = p.axis[2].stride == 2 && phases_x == 2;
  parallel_for(images * block_tasks * runs, [&](size_t task) {
    [[maybe_unused]] const ExactSubnormals exact;
    const ptrdiff_t first = task % runs * kRun, share = task / runs % block_tasks, image = task / runs / block_tasks;
    const ptrdiff_t group = image % p.groups;
    alignas(64) Sums sums[2];
    for (ptrdiff_t block = share * blocks / block_tasks; block < (share + 1) * blocks / block_tasks; ++block) {
      const ptrdiff_t first_row = block * kBlockRows;
      float start[kBlockRows] = {};
      Strip strip{padded + image * p.in_channels * grid.plane + first, weights + (group * blocks + block) * block_size,
                  start, nullptr, nullptr, grid.plane, p.in_channels,
                  static_cast<int>(std::min<ptrdiff_t>(kBlockRows, p.out_channels - first_row)),
                  static_cast<int>(std::min<ptrdiff_t>(kRun, grid.positions - first))};
      for (int i = 0; bias && i < strip.rows; ++i) start[i] = to_float(bias[group * p.out_channels + first_row + i]);
      for (int phase = 0; phase + 1 < static_cast<int>(table.starts.size()); phase += 1 + paired) {
        for (int side = 0; side <= paired; ++side) {
          strip.taps = table.taps.data() + table.starts[phase + side];
          strip.taps_end = table.taps.data() + table.starts[phase + side + 1];
          compute(strip, sums[side]);
        }
        const int r[3] = {phase / phases_x / phases_y, phase / phases_x % phases_y, phase % phases_x};
        scatter(p, grid, r, first, strip.count, strip.rows, sums, paired,
                y + (image * p.out_channels + first_row) * p.out_volume);
      }
    }
  });
}

template <typename T>
std::vector<float> pack(const Problem& p, const T* w) {
  const size_t blocks = divide_up(p.out_channels, kBlockRows), tap_step = size_t{kBlockRows} * p.in_channels;
  std::vector<float> packed(p.groups * blocks * p.kernel_volume * tap_step);
  for (size_t group = 0; group < static_cast<size_t>(p.groups); ++group) {
    for (size_t c = 0; c < static_cast<size_t>(p.in_channels); ++c) {
      for (int row = 0; row < p.out_channels; ++row) {
        float* target = &packed[(group * blocks + row / kBlockRows) * p.kernel_volume * tap_step];
        for (int tap = 0; tap < p.kernel_volume; ++tap) {
          target[tap * tap_step + c * kBlockRows + row % kBlockRows] = to_float(*w++);
        }
      }
    }
  }
  return packed;
}

}  // namespace

std::vector<float> pack_weights(const Problem& p, const void* w) {
  return p.is_float16 ? pack(p, static_cast<const Float16*>(w)) : pack(p, static_cast<const float*>(w));
}

void run_on_cpu(const Problem& p, const void* x, const std::vector<float>& weights, const void* bias, void* y,
                const ParallelFor& parallel_for, bool portable) {
  const auto as = [&](auto element) {
    using T = decltype(element);
    run(p, static_cast<const T*>(x), weights.data(), static_cast<const T*>(bias), static_cast<T*>(y), parallel_for,
        portable ? strip_portable : fastest_strip());
  };
  if (p.batch) p.is_float16 ? as(Float16{}) : as(float{});
}

}  // namespace ctpad

const char* ctpad_cpu_run(const CtpadProblem* raw, const void* x, const void* w, const void* bias, void* y,
                          int portable) {
  ctpad::Problem problem;
  if (const char* error = ctpad::validate(raw, x, w, y, problem)) return error;
  const auto in_turn = [](size_t count, const std::function<void(size_t)>& task) {
    for (size_t i = 0; i < count; ++i) task(i);
  };
  try {
    if (problem.batch) ctpad::run_on_cpu(problem, x, ctpad::pack_weights(problem, w), bias, y, in_turn, portable);
  } catch (const std::exception&) {
    return "there is not enough memory for the padded input";
  }
  return nullptr;
}
