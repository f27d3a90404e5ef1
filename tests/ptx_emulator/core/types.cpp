#include "types.h"

#include <cmath>

double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::Nearest: return std::nearbyint(value);
    case Rounding::Zero: return std::trunc(value);
    case Rounding::Down: return std::floor(value);
    case Rounding::Up: return std::ceil(value);
    default: return std::round(value);
  }
}

Format::Format(int bytes, int exponent_bits, int mantissa_bits, bool has_infinity)
    : bytes(bytes),
      smallest_normal(std::ldexp(1.0, 2 - (1 << (exponent_bits - 1)))),
      mantissa_bits_(mantissa_bits),
      bias_((1 << (exponent_bits - 1)) - 1),
      padding_bits_(8 * bytes - 1 - exponent_bits - mantissa_bits),
      sign_(u64(1) << (exponent_bits + mantissa_bits)),
      largest_(sign_ - 1 - (has_infinity ? u64(1) << mantissa_bits : 1)) {
  if (bytes > 2) return;
  values.assign(2 * sign_, NAN);
  for (u64 code = 0; code <= largest_ + has_infinity; ++code) {
    int const power = code >> mantissa_bits, fraction = code % (1 << mantissa_bits);
    int const significand = fraction + (power ? 1 << mantissa_bits : 0);
    int const scale = std::max(power, 1) - bias_ - mantissa_bits;
    values[code] = code > largest_ ? INFINITY : std::ldexp(float(significand), scale);
    values[sign_ + code] = -values[code];
  }
}

u64 Format::encode(double value, Rounding rounding, bool saturate) const {
  u64 const bits = std::bit_cast<u64>(value);
  if (bytes == 8) return bits;
  if (std::isnan(value)) return (sign_ - 1) << padding_bits_;
  bool const negative = bits >> 63;
  u64 code = largest_ + 1;  // infinity, or NaN in a format that has none
  if (!std::isinf(value)) {
    int const power = std::max(int(bits >> 52 & 2047) - 1023, 1 - bias_);
    double const scale = std::bit_cast<double>(u64(1023 + mantissa_bits_ - power) << 52);
    s64 const significand = std::fabs(round_to_integer(value * scale, rounding));
    code = std::min(code, significand + (u64(power + bias_ - 1) << mantissa_bits_));
    saturate |=
        rounding == Rounding::Zero || rounding == (negative ? Rounding::Up : Rounding::Down);
  }
  return ((saturate ? std::min(code, largest_) : code) + negative * sign_) << padding_bits_;
}

Type const* find_type(Text name) {
  static Format const f16(2, 5, 10), bf16(2, 8, 7), e4m3(1, 4, 3, false), e5m2(1, 5, 2);
  static Format const tf32(4, 8, 10), f32(4, 8, 23), f64(8, 11, 52);
  constexpr auto U = Type::Unsigned, S = Type::Signed, F = Type::Float;
  // clang-format off
  static Type const types[] = {
      {"b32", 4, U}, {"s32", 4, S}, {"u32", 4, U}, {"f32", 4, F, &f32}, {"tf32", 4, F, &tf32},
      {"b64", 8, U}, {"s64", 8, S}, {"u64", 8, U}, {"f64", 8, F, &f64},
      {"b16", 2, U}, {"s16", 2, S}, {"u16", 2, U},
      {"b8", 1, U}, {"s8", 1, S}, {"u8", 1, U}, kPred,
      {"f16", 2, F, &f16}, {"f16x2", 4, F, &f16},
      {"bf16", 2, F, &bf16}, {"bf16x2", 4, F, &bf16},
      {"e4m3", 1, F, &e4m3}, {"e4m3x2", 2, F, &e4m3},
      {"e5m2", 1, F, &e5m2}, {"e5m2x2", 2, F, &e5m2},
  };
  // clang-format on
  for (Type const& type : types) {
    if (type.name == name) return &type;
  }
  return nullptr;
}

Type const& integer_type(int size, bool is_signed) {
  Type const* type = find_type((is_signed ? "s" : "u") + std::to_string(8 * size));
  if (!type) unsupported("an integer of this width");
  return *type;
}
