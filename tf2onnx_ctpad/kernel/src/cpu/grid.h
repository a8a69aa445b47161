// The input is copied once into a grid with a border of zeros. Every tap is then a fixed offset in that flat grid, so
// the inner loops need no bounds check and no im2col.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "common/problem.h"
#include "cpu/float16.h"
#include "cpu/path.h"

namespace ctpad {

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

// The outputs with the remainder r[i] along each axis i, and with `sides` of 2 also those one further along x.
struct PhaseSteps {
  int r[3];
  int sides;
  std::vector<Step> steps;  // in the order of the sum
};

inline PhaseSteps steps_of(const Problem& p, const PaddedGrid& grid, int rz, int ry, int rx, int sides) {
  PhaseSteps result{{rz, ry, rx}, sides, {}};
  const Phase &z = grid.phases[0][rz], &y = grid.phases[1][ry];
  const Phase even = grid.phases[2][rx], odd = sides == 2 ? grid.phases[2][rx + 1] : Phase{};
  for (int tz = 0; tz < z.taps; ++tz) {
    for (int ty = 0; ty < y.taps; ++ty) {
      const ptrdiff_t row = (z.offset - tz * p.axis[0].offset_step) * grid.step[0] +
                            (y.offset - ty * p.axis[1].offset_step) * grid.step[1];
      const int tap_z = z.first_tap + tz * p.axis[0].tap_step, tap_y = y.first_tap + ty * p.axis[1].tap_step;
      const int first_tap = (tap_z * p.axis[1].kernel + tap_y) * p.axis[2].kernel;
      for (PairWalk walk; !walk.is_over(even, odd);) {
        const PairStep step = walk.next(p.axis[2], even, odd);
        const auto whole = [&](int tap) { return tap < 0 ? -1 : first_tap + tap; };
        result.steps.push_back({row + step.offset, {whole(step.tap[0]), whole(step.tap[1])}});
      }
    }
  }
  return result;
}

inline std::vector<PhaseSteps> all_phases(const Problem& p, const PaddedGrid& grid, int most_sides) {
  std::vector<PhaseSteps> phases;
  for (int rz = 0; rz < p.axis[0].phases; ++rz) {
    for (int ry = 0; ry < p.axis[1].phases; ++ry) {
      for (int rx = 0; rx < p.axis[2].phases; rx += most_sides) {
        phases.push_back(steps_of(p, grid, rz, ry, rx, std::min(most_sides, p.axis[2].phases - rx)));
      }
    }
  }
  return phases;
}

// One run of the kernel, once its input is padded.
template <typename T>
struct Job {
  const Problem& p;
  const PaddedGrid& grid;
  const Path& path;
  const float* padded;
  const float* weights;  // [group][block of `width` output channels][tap][input channel][width]
  int width;
  const T* bias;
  T* y;

  int blocks() const { return divide_up(p.out_channels, width); }
  const float* weights_of(ptrdiff_t group, ptrdiff_t block) const {
    return weights + (group * blocks() + block) * p.kernel_volume * p.in_channels * width;
  }
  float bias_of(ptrdiff_t group, ptrdiff_t row) const {
    return bias && row < p.out_channels ? to_float(bias[group * p.out_channels + row]) : 0.0f;
  }
};

}  // namespace ctpad
