// Packing the weights and starting the kernel. `launch(kernel, blocks, threads, arguments...)` runs a kernel, and
// returns an error or null.
#pragma once

#include "cuda/kernel.cuh"

namespace ctpad {

constexpr int kPackingThreads = 256;

template <typename T>
__global__ void pack(const Problem p, const Packing packing, const T* __restrict__ w, float* __restrict__ packed) {
  const int index = blockIdx.x * kPackingThreads + threadIdx.x;
  if (index >= packing.elements) return;
  const int row = index % packing.out_channels, channel = index / packing.out_channels % packing.in_channels;
  const int slice = index / packing.out_channels / packing.in_channels;
  const int tap = slice % p.kernel_volume, group = slice / p.kernel_volume;
  // Past the last channel the product is +0 * -0, and adding -0 leaves every sum as it is, even a sum of -0.
  packed[index] = row < p.out_channels && channel < p.in_channels
                      ? widen(w[((group * p.in_channels + channel) * p.out_channels + row) * p.kernel_volume + tap])
                      : -0.0f;
}

inline const char* packed_bytes(const Problem& p, int64_t& bytes) {
  bytes = Packing(p).elements * sizeof(float);
  return Packing(p).elements > kMaxElements ? "the packed weights would have 2^31 elements or more" : nullptr;
}

template <typename Launch>
const char* dispatch_packing(const Problem& p, const void* w, void* packed, Launch launch) {
  int64_t bytes;
  if (const char* error = packed_bytes(p, bytes)) return error;
  const Packing packing(p);
  const auto as = [&](auto element) {
    using T = decltype(element);
    const unsigned blocks = divide_up(static_cast<int>(packing.elements), kPackingThreads);
    return launch(pack<T>, blocks, kPackingThreads, p, packing, static_cast<const T*>(w), static_cast<float*>(packed));
  };
  return p.is_float16 ? as(__half{}) : as(float{});
}

template <typename T, typename Shape, typename Launch>
const char* launch_tile(const Problem& p, const void* x, const void* packed, const void* bias, void* y,
                        Launch& launch) {
  const Plan plan = plan_of<Shape>(p);
  if (plan.blocks > INT32_MAX) return "the layer needs too many thread blocks";
  return launch(conv_transpose<T, Shape>, static_cast<unsigned>(plan.blocks), Shape::threads, plan,
                static_cast<const T*>(x), static_cast<const float4*>(packed), static_cast<const T*>(bias),
                static_cast<T*>(y));
}

// The batch must not be empty.
template <typename Launch>
const char* dispatch(const Problem& p, TileChoice tile, const void* x, const void* packed, const void* bias, void* y,
                     Launch launch) {
  const auto with = [&](auto shape) {
    using Shape = decltype(shape);
    return p.is_float16 ? launch_tile<__half, Shape>(p, x, packed, bias, y, launch)
                        : launch_tile<float, Shape>(p, x, packed, bias, y, launch);
  };
  switch (tile) {
    case kLarge:
      return with(LargeTile{});
    case kMedium:
      return with(MediumTile{});
    case kNarrow:
      return with(NarrowTile{});
    case kFew:
      return with(FewTile{});
    case kSmall:
      return with(SmallTile{});
    default:
      return with(TinyTile{});
  }
}

}  // namespace ctpad
