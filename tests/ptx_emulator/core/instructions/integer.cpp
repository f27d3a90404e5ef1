// Integer, bit and predicate arithmetic.
#include "elementwise.h"

Step by_lane(Op& op, Type const& result, std::vector<Type const*> types, LaneFunction function) {
  Slot const target = op.target(result);
  std::vector<Slot> slots;
  for (Type const* type : types) slots.push_back(op.source(*type));
  return [=](Warp& w) {
    u64 results[kLanes] = {};
    for (int lane : Each{w.lanes}) {
      s64 x[4] = {};
      for (size_t i = 0; i < slots.size(); ++i) x[i] = w.get(slots[i], lane, *types[i]);
      results[lane] = function(x[0], x[1], x[2], x[3]);
    }
    w.write(target, result, results);
  };
}

static Type const& whole_type(Op& op) {
  Type const& type = op.type();
  if (type.kind == Type::Float) unsupported("not for the type", type.name);
  return type;
}

INSTRUCTION(word_arithmetic, "add|sub|and|or|xor|not|neg") {
  Type const& type = whole_type(op);
  if (type.kind == Type::Predicate && op.name == "not") {
    return elementwise<u32, u32>(op, type, [](u32 a) { return a ^ 1; });
  }
  return with_word(type, [&]<class T>(T) {
    if (op.name == "add") return elementwise<T, T, T>(op, type, std::plus<T>());
    if (op.name == "sub") return elementwise<T, T, T>(op, type, std::minus<T>());
    if (op.name == "and") return elementwise<T, T, T>(op, type, std::bit_and<T>());
    if (op.name == "or") return elementwise<T, T, T>(op, type, std::bit_or<T>());
    if (op.name == "xor") return elementwise<T, T, T>(op, type, std::bit_xor<T>());
    if (op.name == "not") return elementwise<T, T>(op, type, std::bit_not<T>());
    return elementwise<T, T>(op, type, std::negate<T>());
  });
}

INSTRUCTION(extremum, "min|max") {
  Type const& type = whole_type(op);
  bool const is_min = op.name == "min";
  if (op.flag("relu")) {
    return by_lane(op, type, {&type, &type}, [=](s64 a, s64 b, s64, s64) {
      return std::max<s64>(is_min ? std::min(a, b) : std::max(a, b), 0);
    });
  }
  return with_integer(type, [&]<class T>(T) {
    return is_min ? elementwise<T, T, T>(op, [](T a, T b) { return a < b ? a : b; })
                  : elementwise<T, T, T>(op, [](T a, T b) { return a > b ? a : b; });
  });
}

INSTRUCTION(divide, "div|rem") {
  Type const& type = whole_type(op);
  bool const is_signed = type.kind == Type::Signed, is_remainder = op.name == "rem";
  return by_lane(op, type, {&type, &type}, [=](s64 a, s64 b, s64, s64) -> u64 {
    if (b == 0) return -1;  // PTX leaves it to the machine
    u64 const quotient = !is_signed ? u64(a) / u64(b) : b == -1 ? -u64(a) : u64(a / b);
    return is_remainder ? a - quotient * b : quotient;
  });
}

INSTRUCTION(multiply, "mul|mad") {
  Text const part = op.require("lo|hi|wide");
  Type const& type = whole_type(op);
  bool const adds = op.name == "mad", is_signed = type.kind == Type::Signed;
  if (part == "lo") {
    return with_word(type, [&]<class T>(T) {
      return adds ? elementwise<T, T, T, T>(op, type, [](T a, T b, T c) { return a * b + c; })
                  : elementwise<T, T, T>(op, type, std::multiplies<T>());
    });
  }
  if (part == "wide" && type.size == 4 && !adds) {
    return is_signed ? elementwise<s64, s32, s32>(op, std::multiplies<s64>())
                     : elementwise<u64, u32, u32>(op, std::multiplies<u64>());
  }
  Type const& result = part == "wide" ? integer_type(2 * type.size, is_signed) : type;
  std::vector<Type const*> operands{&type, &type};
  if (adds) operands.push_back(&result);
  int const dropped = part == "hi" ? type.bits() : 0;
  return by_lane(op, result, operands, [=](s64 a, s64 b, s64 c, s64) {
    using Wide = unsigned __int128;
    return u64((is_signed ? Wide(a) * Wide(b) : Wide(u64(a)) * u64(b)) >> dropped) + c;
  });
}

INSTRUCTION(shift, "shl|shr") {
  return with_integer(whole_type(op), [&]<class T>(T) {
    constexpr u32 kBits = 8 * sizeof(T);
    if (op.name == "shl") {
      return elementwise<T, T, u32>(op, [](T a, u32 n) { return n < kBits ? T(a << n) : T(0); });
    }
    return elementwise<T, T, u32>(op, [](T a, u32 n) {
      T const shifted = a >> std::min(n, kBits - 1);
      return std::is_signed_v<T> || n < kBits ? shifted : T(0);
    });
  });
}

INSTRUCTION(select, "selp") {
  Type const& type = op.type();
  Slot const target = op.target(type), a = op.source(type), b = op.source(type);
  Slot const choice = op.source(kPred), planes = type.size == 8 ? 2 : 1;
  return [=](Warp& w) {
    for (Slot plane = 0; plane < planes; ++plane) {
      Plane result;
      for (int i = 0; i < kLanes; ++i) {
        u32 const mask = -w.get(choice, i);
        result[i] = (w.get(a + plane, i) & mask) | (w.get(b + plane, i) & ~mask);
      }
      w.write(target + plane, result);
    }
  };
}

INSTRUCTION(funnel_shift, "shf") {
  bool const left = op.require("l|r") == "l", clamp = op.require("clamp|wrap") == "clamp";
  Type const& type = whole_type(op);
  return by_lane(op, type, {&kU32, &kU32, &kU32}, [=](u64 low, u64 high, u64 count, s64) {
    count = clamp ? std::min<u64>(count, 32) : count & 31;
    return (high << 32 | low) >> (left ? 32 - count : count);
  });
}

INSTRUCTION(unary, "abs|cnot|popc|clz|brev|bfind") {
  bool const from_top = op.flag("shiftamt");
  Type const& type = whole_type(op);
  int const bits = type.bits();
  auto const of = [&](Type const& result, std::function<u64(u64)> function) {
    return by_lane(op, result, {&type}, [=](s64 a, s64, s64, s64) { return function(a); });
  };
  if (op.name == "abs") return of(type, [](u64 a) { return s64(a) < 0 ? -a : a; });
  if (op.name == "cnot") return of(type, [](u64 a) { return !a; });
  if (op.name == "popc") return of(kU32, [](u64 a) { return std::popcount(a); });
  if (op.name == "clz") return of(kU32, [=](u64 a) { return bits - std::bit_width(a); });
  if (op.name == "brev") {
    return of(type, [=](u64 a) {
      u64 reversed = 0;
      for (int i = 0; i < bits; ++i) reversed = reversed << 1 | (a >> i & 1);
      return reversed;
    });
  }
  return of(kU32, [=, is_signed = type.kind == Type::Signed](u64 a) {
    int const length = std::bit_width(is_signed && s64(a) < 0 ? ~a : a);
    return from_top && length ? bits - length : length - 1;
  });
}

static u64 low_bits(u64 count) { return count < 64 ? (u64(1) << count) - 1 : ~u64(0); }

INSTRUCTION(extract_field, "bfe") {
  Type const& type = whole_type(op);
  bool const is_signed = type.kind == Type::Signed;
  return by_lane(op, type, {&type, &kU32, &kU32}, [=](s64 a, u8 start, u8 length, s64) {
    u64 const moved = is_signed ? a >> std::min<int>(start, 63) : start < 64 ? u64(a) >> start : 0;
    bool const negative = is_signed && length && moved >> std::min(length - 1, 63) & 1;
    return negative ? moved | ~low_bits(length) : moved & low_bits(length);
  });
}

INSTRUCTION(insert_field, "bfi") {
  Type const& type = whole_type(op);
  return by_lane(op, type, {&type, &type, &kU32, &kU32}, [](u64 field, u64 a, u8 start, u8 length) {
    if (start >= 64) return a;
    u64 const mask = low_bits(length) << start;
    return (a & ~mask) | (field << start & mask);
  });
}

INSTRUCTION(bit_mask, "bmsk") {
  bool const wrap = op.require("clamp|wrap") == "wrap";
  return by_lane(op, whole_type(op), {&kU32, &kU32}, [=](u64 start, u64 length, s64, s64) {
    if (wrap) start &= 31, length &= 31;
    return start < 32 ? low_bits(length) << start : 0;
  });
}

INSTRUCTION(permute, "prmt") {
  op.require("b32");
  return elementwise<u32, u32, u32, u32>(op, [](u32 a, u32 b, u32 selectors) {
    u32 result = 0;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      u32 const nibble = selectors >> 4 * i, byte = (nibble & 4 ? b : a) >> 8 * (nibble & 3) & 255;
      result |= (nibble & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
    }
    return result;
  });
}

INSTRUCTION(look_up_logic, "lop3") {
  op.require("b32");
  return elementwise<u32, u32, u32, u32, u32>(op, [](u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) {
      result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
  });
}
