// The tiling for small images with many channels. Their border would waste much of a strip, and their weights outgrow
// the caches. So vectors run along output channels, and each slice of the weights serves all images while it is at
// hand.
#pragma once

#include "cpu/grid.h"
#include "cpu/kernel.h"
#include "cpu/subnormals.h"

namespace ctpad {

// Where one phase's outputs are, over the whole batch, for the first channel of the first group.
struct Places {
  std::vector<ptrdiff_t> inputs, outputs;

  Places(const Problem& p, const PaddedGrid& grid, const int (&r)[3]) {
    const Axis &az = p.axis[0], &ay = p.axis[1], &ax = p.axis[2];
    for (ptrdiff_t image = 0; image < p.batch; ++image) {
      const ptrdiff_t input = image * p.groups * p.in_channels * grid.plane;
      const ptrdiff_t output = image * p.groups * p.out_channels * p.out_volume;
      for (ptrdiff_t z = 0; z < grid.phases[0][r[0]].outputs; ++z) {
        for (ptrdiff_t y = 0; y < grid.phases[1][r[1]].outputs; ++y) {
          const ptrdiff_t row = (z * az.stride + r[0]) * ay.out + y * ay.stride + r[1];
          for (ptrdiff_t x = 0; x < grid.phases[2][r[2]].outputs; ++x) {
            inputs.push_back(input + z * grid.step[0] + y * grid.step[1] + x);
            outputs.push_back(output + row * ax.out + x * ax.stride + r[2]);
          }
        }
      }
    }
  }
};

constexpr int kPatchRun = 16 * kPatch;  // positions in one task

// Adds one phase's products for `count` positions to `sums`.
template <typename T>
void add_phase(const Job<T>& job, const PhaseSteps& phase, const float* input, const float* weights,
               const ptrdiff_t* positions, int count, float* sums) {
  const int channels = job.p.in_channels, slice = 2048 / job.width;  // 8 kB of weights stay in the nearest cache
  const int patches = divide_up(count, kPatch);
  const auto slice_of = [&](size_t step, ptrdiff_t channel) {
    return weights + (ptrdiff_t{phase.steps[step].tap[0]} * channels + channel) * job.width;
  };
  for (size_t step = 0; step < phase.steps.size(); ++step) {
    for (int channel = 0; channel < channels; channel += slice) {
      Patch patch{};
      patch.input = input + phase.steps[step].input + channel * job.grid.plane;
      patch.weights = slice_of(step, channel);
      patch.upcoming = channel + slice < channels ? slice_of(step, channel + slice)
                                                  : slice_of(std::min(step + 1, phase.steps.size() - 1), 0);
      patch.plane = job.grid.plane;
      patch.in_channels = std::min(slice, channels - channel);
      for (int i = 0; i < patches; ++i) {
        const int first = i * count / patches;
        patch.positions = positions + first;
        patch.count = (i + 1) * count / patches - first;
        job.path.patch(patch, sums + first * job.width);
      }
    }
  }
}

template <typename T>
void run_patches(const Job<T>& job, const ParallelFor& parallel_for) {
  const Problem& p = job.p;
  const std::vector<PhaseSteps> phases = all_phases(p, job.grid, 1);
  std::vector<Places> places;
  for (const PhaseSteps& phase : phases) places.emplace_back(p, job.grid, phase.r);
  const ptrdiff_t blocks = job.blocks(), runs = (places[0].inputs.size() + kPatchRun - 1) / kPatchRun;

  parallel_for(p.groups * blocks * runs, [&](size_t task) {
    const ExactSubnormals exact;
    const ptrdiff_t run = task % runs, block = task / runs % blocks, group = task / runs / blocks;
    const ptrdiff_t first_row = block * job.width, rows = std::min<ptrdiff_t>(job.width, p.out_channels - first_row);
    const float* const input = job.padded + group * p.in_channels * job.grid.plane;
    T* const y = job.y + (group * p.out_channels + first_row) * p.out_volume;
    float bias[kWidestPatch];
    for (int row = 0; row < job.width; ++row) bias[row] = job.bias_of(group, first_row + row);
    alignas(64) float sums[kPatchRun * kWidestPatch];

    for (size_t i = 0; i < phases.size(); ++i) {
      const ptrdiff_t total = places[i].inputs.size(), first = run * total / runs;
      const int count = static_cast<int>((run + 1) * total / runs - first);
      for (int at = 0; at < count; ++at) std::copy_n(bias, job.width, sums + at * job.width);
      add_phase(job, phases[i], input, job.weights_of(group, block), places[i].inputs.data() + first, count, sums);
      for (ptrdiff_t row = 0; row < rows; ++row) {
        for (int at = 0; at < count; ++at) {
          const float sum = sums[at * job.width + row];
          assign(y[row * p.out_volume + places[i].outputs[first + at]], sum == sum ? sum : same_bits<float>(kNanBits));
        }
      }
    }
  });
}

}  // namespace ctpad
