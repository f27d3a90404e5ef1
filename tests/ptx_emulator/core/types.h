// PTX's types, and rounding to its floating-point formats.
#pragma once

#include "basics.h"

enum class Rounding { Nearest, Zero, Down, Up, NearestAway };

double round_to_integer(double value, Rounding rounding);

class Format {
 public:
  Format(int bytes, int exponent_bits, int mantissa_bits, bool has_infinity = true);

  double decode(u64 bits) const {
    if (bytes <= 2) return values[bits & (values.size() - 1)];
    return bytes == 4 ? std::bit_cast<float>(u32(bits)) : std::bit_cast<double>(bits);
  }
  u64 encode(double value, Rounding rounding = Rounding::Nearest, bool saturate = false) const;

  int const bytes;
  double const smallest_normal;
  std::vector<float> values;  // of every code, for formats of up to 16 bits

 private:
  int const mantissa_bits_, bias_, padding_bits_;
  u64 const sign_, largest_;  // codes
};

struct Type {
  enum Kind { Predicate, Unsigned, Signed, Float };
  Text name;
  int size;  // bytes
  Kind kind;
  Format const* format = nullptr;

  int elements() const { return format ? size / format->bytes : 1; }
  int bits() const { return 8 * size; }
  // Sign- or zero-extends the low `size` bytes.
  s64 extend(u64 value) const {
    int const spare = 64 - bits();
    return kind == Signed ? s64(value << spare) >> spare : s64(value << spare >> spare);
  }
};

Type const* find_type(Text name);  // null if there is none
Type const& integer_type(int size, bool is_signed = false);

inline constexpr Type kPred{"pred", 1, Type::Predicate}, kU16{"u16", 2, Type::Unsigned},
    kU32{"u32", 4, Type::Unsigned}, kS32{"s32", 4, Type::Signed}, kU64{"u64", 8, Type::Unsigned};
