// Runs the CUDA kernel's own source on the CPU. It shows the kernel's logic and memory use, and nothing of a GPU.
//
// Standard input holds cases: a CtpadProblem, the tile, whether there is a bias, then x, w and the bias.
// For each, standard output gets the emulated result, then the CPU kernel's AVX2 and portable results.
#include <cstdio>
#include <memory>
#include <vector>

#include "shim.h"
// The shim must come first.
#include "cuda/kernel.cuh"

namespace {

using Bytes = std::vector<char>;

Bytes read_bytes(size_t count) {
  Bytes bytes(count);  // exactly sized, so that AddressSanitizer sees any overrun
  if (count && std::fread(bytes.data(), 1, count, stdin) != count) std::exit(3);
  return bytes;
}

void finish(const char* error, const Bytes& y) {
  if (error) std::fprintf(stderr, "%s\n", error), std::exit(4);
  if (!y.empty()) std::fwrite(y.data(), 1, y.size(), stdout);
}

}  // namespace

int main() {
  struct {
    CtpadProblem raw;
    int64_t tile, has_bias;
  } header;
  while (std::fread(&header, sizeof header, 1, stdin) == 1) {
    ctpad::Problem p;
    finish(ctpad::validate(&header.raw, p), {});
    const size_t per_group = size_t{p.is_float16 ? 2u : 4u} * p.groups;
    const Bytes x = read_bytes(per_group * p.batch * p.in_channels * p.in_volume);
    const Bytes w = read_bytes(per_group * p.in_channels * p.out_channels * p.kernel_volume);
    const Bytes bias = read_bytes(header.has_bias * per_group * p.out_channels);
    const void* const bias_data = header.has_bias ? bias.data() : nullptr;
    const size_t out_bytes = per_group * p.batch * p.out_channels * p.out_volume;

    const auto launch = [](auto kernel, unsigned blocks, auto... arguments) -> const char* {
      shim::launch(blocks, ctpad::kThreads, [&] { kernel(arguments...); });
      return nullptr;
    };
    const auto tile = header.tile < ctpad::kTileChoices ? ctpad::TileChoice(header.tile) : ctpad::choose_tile(p);
    Bytes y(out_bytes, 0x55);
    finish(ctpad::dispatch(p, tile, x.data(), w.data(), bias_data, y.data(), launch), y);
    for (int portable : {0, 1}) {
      y.assign(out_bytes, 0x66);
      finish(ctpad_cpu_run(&header.raw, x.data(), w.data(), bias_data, y.data(), portable), y);
    }
  }
}
