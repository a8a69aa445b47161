// Runs the CUDA kernel's own source on the CPU. It shows the kernel's logic and memory use, and nothing of a GPU.
// With an argument, it prints what each case's memory requests would cost, in place of its result.
#include <cstring>
#include <memory>

#include "cases.h"
#include "counting.h"
// The shim must come first.
#include "cuda/dispatch.cuh"

namespace {

// Aligned as cudaMalloc has it.
struct DeviceMemory {
  char* data;

  explicit DeviceMemory(const Bytes& content) : data(new (std::align_val_t(256)) char[content.size()]) {
    std::copy(content.begin(), content.end(), data);
  }
  ~DeviceMemory() { ::operator delete[](data, std::align_val_t(256)); }
};

}  // namespace

int main(int count, char**) {
  counting::is_on = count > 1;
  const auto in_turn = [](auto kernel, unsigned blocks, unsigned threads, auto... arguments) -> const char* {
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(arguments...);
    }
    return nullptr;
  };
  const auto together = [](auto kernel, unsigned blocks, unsigned threads, auto... arguments) -> const char* {
    shim::launch(blocks, threads, [&] { kernel(arguments...); });
    return nullptr;
  };
  for (Case item; item.read();) {
    if (!item.p.batch) continue;
    int64_t bytes;
    require(ctpad::packed_bytes(item.p, bytes));
    const DeviceMemory x(item.x), packed(Bytes(bytes, 0x77)), y(Bytes(item.output_bytes, 0x55));
    const auto tile = item.tile < ctpad::kTileChoices ? ctpad::TileChoice(item.tile) : ctpad::choose_tile(item.p);
    require(ctpad::dispatch_packing(item.p, item.w.data(), packed.data, in_turn));
    require(ctpad::dispatch(item.p, tile, x.data, packed.data, item.bias_or_null(), y.data, together));
    counting::is_on ? counting::report(stdout) : write_result(Bytes(y.data, y.data + item.output_bytes));
  }
}
