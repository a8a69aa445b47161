// The kernel reaches memory only through these, and every thread of a warp makes every call. So the emulator can
// define CTPAD_OBSERVE to count each request's sectors and bank conflicts.
#pragma once

#ifndef CTPAD_OBSERVE
#define CTPAD_OBSERVE(kind, is_active, address)
#endif

namespace ctpad {

template <typename T>
__device__ __forceinline__ T read_input(bool exists, const T* __restrict__ x, unsigned index) {
  CTPAD_OBSERVE(kInputs, exists, x + index);
  return exists ? x[index] : T{};
}

__device__ __forceinline__ void read_weights(bool exists, const float4* __restrict__ w, int index, float4& value) {
  CTPAD_OBSERVE(kWeights, exists, w + index);
  if (exists) value = w[index];
}

template <typename T>
__device__ __forceinline__ T read_shared(const T& source) {
  CTPAD_OBSERVE(kShared, true, &source);
  return source;
}

template <typename T>
__device__ __forceinline__ void write_shared(bool exists, T* array, int index, T value) {
  CTPAD_OBSERVE(kShared, exists, array + index);
  if (exists) array[index] = value;
}

template <typename T>
__device__ __forceinline__ void write_output(bool exists, T* target, T value) {
  CTPAD_OBSERVE(kOutputs, exists, target);
  if (exists) *target = value;
}

// The outputs of two neighbouring phases.
template <typename T>
struct __align__(2 * sizeof(T)) Pair {
  T even, odd;
};

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ float widen(__half value) { return __half2float(value); }
__device__ __forceinline__ void narrow(float value, float& target) { target = value; }
__device__ __forceinline__ void narrow(float value, __half& target) { target = __float2half_rn(value); }

}  // namespace ctpad
