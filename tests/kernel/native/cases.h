// Standard input holds cases: a CtpadProblem, the CUDA tile, whether there is a bias, then x, w and the bias.
// Standard output gets each one's result.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "common/problem.h"

using Bytes = std::vector<char>;  // exactly sized, so that AddressSanitizer sees any overrun

inline void require(const char* error) {
  if (error) std::fprintf(stderr, "%s\n", error), std::exit(4);
}

struct Case {
  ctpad::Problem p;
  int64_t tile;
  Bytes x, w, bias;
  size_t output_bytes;

  const void* bias_or_null() const { return bias.empty() ? nullptr : bias.data(); }

  bool read() {
    struct {
      CtpadProblem raw;
      int64_t tile, has_bias;
    } header;
    if (std::fread(&header, sizeof header, 1, stdin) != 1) return false;
    require(ctpad::validate(&header.raw, p));
    tile = header.tile;
    const size_t per_group = size_t{p.is_float16 ? 2u : 4u} * p.groups;
    x = read_bytes(per_group * p.batch * p.in_channels * p.in_volume);
    w = read_bytes(per_group * p.in_channels * p.out_channels * p.kernel_volume);
    bias = read_bytes(header.has_bias * per_group * p.out_channels);
    output_bytes = per_group * p.batch * p.out_channels * p.out_volume;
    return true;
  }

  static Bytes read_bytes(size_t count) {
    Bytes bytes(count);
    if (count && std::fread(bytes.data(), 1, count, stdin) != count) std::exit(3);
    return bytes;
  }
};

inline void write_result(const Bytes& y) {
  if (!y.empty()) std::fwrite(y.data(), 1, y.size(), stdout);
}
