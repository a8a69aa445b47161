// IEEE binary16 conversions for the CPU kernel, in plain integer code so that they are the same on every processor.
#pragma once

#include <cstdint>
#include <cstring>

namespace ctpad {

struct Float16 {
  uint16_t bits;
};

template <typename To, typename From>
To same_bits(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

inline float to_float(float value) { return value; }

inline float to_float(Float16 value) {
  const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16, magnitude = value.bits & 0x7fffu;
  if (magnitude < 0x400) return same_bits<float>(sign | same_bits<uint32_t>(magnitude * 0x1p-24f));  // subnormal
  const uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;  // Inf and NaN keep an all-ones exponent
  return same_bits<float>(sign | ((magnitude << 13) + (rebias << 23)));
}

inline void assign(float& target, float value) { target = value; }

// Rounds to nearest, ties to even.
inline void assign(Float16& target, float value) {
  const uint32_t bits = same_bits<uint32_t>(value), magnitude = bits & 0x7fffffff;
  uint32_t result;
  if (magnitude > 0x7f800000) {
    result = 0x7fff;
  } else if (magnitude >= 0x477ff000) {  // 65520 and up
    result = 0x7c00;
  } else if (magnitude < 0x38800000) {  // subnormal: floats near 0.5 have just its spacing, so adding 0.5 rounds it
    result = same_bits<uint32_t>(same_bits<float>(magnitude) + 0.5f) - same_bits<uint32_t>(0.5f);
  } else {
    result = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  target.bits = static_cast<uint16_t>(result | (bits >> 16 & 0x8000));
}

}  // namespace ctpad
