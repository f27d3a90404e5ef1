// The operations of atomics, bulk reductions and redux.
#pragma once

#include <cmath>

#include "../types.h"

// PTX's min and max: a NaN loses, and -0 is below +0.
template <class T>
T maximum(T a, T b) {
  return (a > b) | (b != b) | ((a == b) & !std::signbit(a)) ? a : b;
}

template <class T>
T minimum(T a, T b) {
  return -maximum(-a, -b);
}

constexpr Text kReductions = "add|min|max|and|or|xor|inc|dec|exch|cas";

inline u64 reduce_integers(Text name, bool is_signed, u64 old, u64 operand, u64 swap = 0) {
  bool const less = is_signed ? s64(old) < s64(operand) : old < operand;
  if (name == "add") return old + operand;
  if (name == "min") return less ? old : operand;
  if (name == "max") return less ? operand : old;
  if (name == "and") return old & operand;
  if (name == "or") return old | operand;
  if (name == "xor") return old ^ operand;
  if (name == "inc") return less ? old + 1 : 0;
  if (name == "dec") return old == 0 || old > operand ? operand : old - 1;
  if (name == "cas") return old == operand ? swap : old;
  return operand;
}

// Applies a reduction in place to `size` bytes that hold values of `type`. Only cas has `swap`.
inline void reduce_bytes(Text name, Type const& type, u8* target, u8 const* operand, size_t size,
                         u8 const* swap = nullptr) {
  size_t const step = type.size / type.elements();
  for (size_t at = 0; at < size; at += step) {
    u64 a = 0, b = 0, c = 0;
    memcpy(&a, target + at, step);
    memcpy(&b, operand + at, step);
    if (swap) memcpy(&c, swap + at, step);
    if (Format const* format = type.format) {
      double const x = format->decode(a), y = format->decode(b);
      a = format->encode(name == "add" ? x + y : name == "min" ? minimum(x, y) : maximum(x, y));
    } else {
      a = reduce_integers(name, type.kind == Type::Signed, type.extend(a), type.extend(b), c);
    }
    memcpy(target + at, &a, step);
  }
}
