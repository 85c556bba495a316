#pragma once

#include <bit>
#include <cstdint>

#include "core/dtype.h"

// Scalar conversions that need no instruction set, so that host and device code can share them.
namespace gorgon {

// An IEEE-like format with this many exponent and mantissa bits, for finite values.
template <int kExponent, int kMantissa>
struct NarrowFloat {
  static constexpr int kShift = 23 - kMantissa;
  static constexpr uint32_t kBias = (1U << (kExponent - 1)) - 1;
  static constexpr uint32_t kSign = 1U << (kExponent + kMantissa);

  static constexpr float power_of_two(int exponent) {
    return std::bit_cast<float>(static_cast<uint32_t>(127 + exponent) << 23);
  }

  static constexpr float widen(uint32_t bits) {
    const uint32_t magnitude = bits & (kSign - 1);
    const float value = magnitude >> kMantissa == 0
                            ? static_cast<float>(magnitude) * power_of_two(1 - int{kBias} - kMantissa)
                            : std::bit_cast<float>((magnitude << kShift) + ((127 - kBias) << 23));
    return (bits & kSign) != 0 ? -value : value;
  }

  // Magnitudes that round past `largest` become it.
  static constexpr uint32_t narrow(float value, uint32_t largest) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7FFFFFFFU;
    uint32_t rounded = 0;
    if (magnitude < (128 - kBias) << 23) {
      // Adding a number whose last place is one subnormal step makes the hardware do the rounding.
      const float step_aligned = power_of_two(24 - int{kBias} - kMantissa);
      rounded = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + step_aligned) -
                std::bit_cast<uint32_t>(step_aligned);
    } else {
      const uint32_t rebiased = magnitude - ((127 - kBias) << 23);
      rounded = (rebiased + (1U << (kShift - 1)) - 1 + (rebiased >> kShift & 1)) >> kShift;
    }
    return (bits >> 31 != 0 ? kSign : 0) | (rounded < largest ? rounded : largest);
  }
};

constexpr bool is_nan(float value) { return (std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU) > 0x7F800000U; }

constexpr float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>(is_nan(value) ? 0x7FFFU : (bits + 0x7FFFU + (bits >> 16 & 1)) >> 16);
}

constexpr float f16_to_float(uint16_t bits) {
  if ((bits & 0x7C00U) != 0x7C00U) return NarrowFloat<5, 10>::widen(bits);
  return std::bit_cast<float>((bits & 0x8000U) << 16 | 0x7F800000U | (bits & 0x3FFU) << 13);
}

constexpr uint16_t float_to_f16(float value) {
  return static_cast<uint16_t>(is_nan(value) ? 0x7FFFU : NarrowFloat<5, 10>::narrow(value, 0x7C00U));
}

constexpr float fp8_to_float(uint8_t bits) {
  return (bits & 0x7FU) == 0x7FU ? std::bit_cast<float>(0x7FC00000U) : NarrowFloat<4, 3>::widen(bits);
}

constexpr uint8_t float_to_fp8(float value) {
  return static_cast<uint8_t>(is_nan(value) ? 0x7FU : NarrowFloat<4, 3>::narrow(value, 0x7EU));
}

constexpr float load_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::F32) return static_cast<const float*>(data)[index];
  if (dtype == DType::FP8) return fp8_to_float(static_cast<const uint8_t*>(data)[index]);
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::BF16 ? bf16_to_float(bits) : f16_to_float(bits);
}

constexpr void store_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::F32) {
    static_cast<float*>(data)[index] = value;
  } else if (dtype == DType::FP8) {
    static_cast<uint8_t*>(data)[index] = float_to_fp8(value);
  } else {
    static_cast<uint16_t*>(data)[index] = dtype == DType::BF16 ? float_to_bf16(value) : float_to_f16(value);
  }
}

}  // namespace gorgon
