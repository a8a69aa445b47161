// The usual tiling: a few output channels at a time, along a run of grid positions.
#pragma once

#include <type_traits>

#include "cpu/grid.h"
#include "cpu/kernel.h"
#include "cpu/subnormals.h"

namespace ctpad {

// The order in which strips go through the positions. That is the padded grid's own, with its border, unless rows of
// whole vectors waste less.
struct Course {
  ptrdiff_t width, height, positions;

  Course(const PaddedGrid& grid, int vector) : width(grid.pitch[2]), height(grid.pitch[1]), positions(grid.positions) {
    const ptrdiff_t row = ptrdiff_t{divide_up(grid.phases[2][0].outputs, vector)} * vector;
    const ptrdiff_t by_rows = row * grid.phases[1][0].outputs * grid.phases[0][0].outputs;
    if (by_rows < positions) width = row, height = grid.phases[1][0].outputs, positions = by_rows;
  }

  ptrdiff_t offset_of(const PaddedGrid& grid, ptrdiff_t position) const {
    const ptrdiff_t row = position / width;
    return row / height * grid.step[0] + row % height * grid.step[1] + position % width;
  }
};

// Moves the sums of `count` positions from `first` on to their outputs, skipping the positions in the border.
// With a stride of 2 both phases of a row go together, so that the stores are contiguous.
template <typename T>
void scatter(const Job<T>& job, const Course& course, const int (&r)[3], ptrdiff_t first, int count, int rows,
             const StripSums* sums, bool paired, T* y) {
  const Problem& p = job.p;
  const PaddedGrid& grid = job.grid;
  const Axis &ay = p.axis[1], &ax = p.axis[2];
  ptrdiff_t qx = first % course.width, qy = first / course.width % course.height;
  ptrdiff_t qz = first / course.width / course.height, done = 0;
  const auto next_row = [&] {
    done += course.width - qx;
    qx = 0;
    if (++qy == course.height) qy = 0, ++qz;
  };
  for (; done < count; next_row()) {
    if (qz >= grid.phases[0][r[0]].outputs || qy >= grid.phases[1][r[1]].outputs) continue;
    const ptrdiff_t length = std::min(count - done, grid.phases[2][r[2]].outputs - qx);
    const ptrdiff_t pairs = paired ? std::max<ptrdiff_t>(std::min(length, grid.phases[2][1].outputs - qx), 0) : 0;
    const ptrdiff_t out_row = (qz * p.axis[0].stride + r[0]) * ay.out + qy * ay.stride + r[1];
    const ptrdiff_t start = out_row * ax.out + qx * ax.stride + r[2];
    for (int row = 0; row < rows && length > 0; ++row) {
      T* __restrict__ target = y + ptrdiff_t{row} * p.out_volume + start;
      const float *even = sums[0][row] + done, *odd = sums[paired][row] + done;
      if constexpr (std::is_same_v<T, float>) {
        job.path.interleave(even, odd, target, pairs);
      } else {
        for (ptrdiff_t i = 0; i < pairs; ++i) assign(target[2 * i], even[i]), assign(target[2 * i + 1], odd[i]);
      }
      for (ptrdiff_t i = pairs; i < length; ++i) assign(target[i * ax.stride], even[i]);
    }
  }
}

template <typename T>
void run_strips(const Job<T>& job, const ParallelFor& parallel_for) {
  constexpr int kBlocksPerTask = 8;
  const Problem& p = job.p;
  const PaddedGrid& grid = job.grid;
  const bool shares_inputs = p.out_channels <= kFewRows;
  const std::vector<PhaseSteps> phases = all_phases(p, grid, shares_inputs ? 2 : 1);
  const bool is_paired = p.axis[2].stride == 2 && p.axis[2].phases == 2;
  const ptrdiff_t blocks = job.blocks(), shares = divide_up(job.blocks(), kBlocksPerTask);
  const Course course(grid, job.path.vector);
  const ptrdiff_t runs = (course.positions + kRun - 1) / kRun;

  parallel_for(ptrdiff_t{p.batch} * p.groups * shares * runs, [&](size_t task) {
    const ExactSubnormals exact;
    const ptrdiff_t first = task % runs * kRun, share = task / runs % shares, image = task / runs / shares;
    const ptrdiff_t group = image % p.groups;
    const int count = static_cast<int>(std::min<ptrdiff_t>(kRun, course.positions - first));
    ptrdiff_t vectors[kRun / 4];
    for (int i = 0; i * job.path.vector < count; ++i) vectors[i] = course.offset_of(grid, first + i * job.path.vector);
    alignas(64) StripSums sums[2];
    for (ptrdiff_t block = share * blocks / shares; block < (share + 1) * blocks / shares; ++block) {
      const ptrdiff_t first_row = block * job.width;
      float bias[kMostRows];
      for (int i = 0; i < job.width; ++i) bias[i] = job.bias_of(group, first_row + i);
      Strip strip{};
      strip.input = job.padded + image * p.in_channels * grid.plane;
      strip.vectors = vectors;
      strip.weights = job.weights_of(group, block);
      strip.bias = bias;
      strip.plane = grid.plane;
      strip.in_channels = p.in_channels;
      strip.width = job.width;
      strip.rows = static_cast<int>(std::min<ptrdiff_t>(job.width, p.out_channels - first_row));
      strip.count = count;
      T* const y = job.y + (image * p.out_channels + first_row) * p.out_volume;

      for (const PhaseSteps& phase : phases) {
        strip.steps = phase.steps.data();
        strip.steps_end = strip.steps + phase.steps.size();
        (phase.sides == 2 ? job.path.paired_strip : job.path.strip)(strip, sums + (is_paired && phase.r[2]));
        if (!is_paired) {
          for (int side = 0; side < phase.sides; ++side) {
            const int r[3] = {phase.r[0], phase.r[1], phase.r[2] + side};
            scatter(job, course, r, first, count, strip.rows, sums + side, false, y);
          }
        } else if (phase.r[2] + phase.sides == 2) {
          scatter(job, course, {phase.r[0], phase.r[1], 0}, first, count, strip.rows, sums, true, y);
        }
      }
    }
  });
}

}  // namespace ctpad
