// Floating-point arithmetic, comparisons and conversions. Approximate functions are exact here.
#include <cfloat>
#include <cmath>

#include "elementwise.h"
#include "reductions.h"

namespace {

using Numbers = std::array<double, 2 * kLanes>;  // the low elements, then a packed type's high ones

// A sum in float64, nudged toward what was rounded away so that a second rounding sees it.
double sticky_sum(double a, double b) {
  double const total = a + b, lost = (a - (total - (total - a))) + (b - (total - a));
  bool const nudge = std::fabs(lost) > 0 && !(std::bit_cast<u64>(total) & 1);
  return nudge ? std::nextafter(total, lost * INFINITY) : total;
}

template <class T>
T flushed(T value, T smallest) {
  return std::fabs(value) < smallest ? std::copysign(T(0), value) : value;
}

Rounding rounding_of(Text modifier) {
  if (modifier == "rna") return Rounding::NearestAway;
  if (modifier.starts_with("rz")) return Rounding::Zero;
  if (modifier.starts_with("rm")) return Rounding::Down;
  return modifier.starts_with("rp") ? Rounding::Up : Rounding::Nearest;
}

// From a register to its numbers.
struct Unpacker {
  Slot slot;
  Type const* type;
  bool ftz;

  void read(Warp const& w, double* numbers) const {
    Format const* format = type->format;
    if (type->name == "f32" && !ftz) {
      for (int i = 0; i < kLanes; ++i) numbers[i] = lane_as<float>(w.registers + slot, i);
      return;
    }
    for (int i = 0; i < kLanes * type->elements(); ++i) {
      u64 const bits = w.get(slot, i % kLanes, *type);
      if (format) {
        numbers[i] = format->decode(bits >> i / kLanes * 8 * format->bytes);
        if (ftz) numbers[i] = flushed(numbers[i], format->smallest_normal);
      } else {
        numbers[i] = type->kind == Type::Signed ? double(s64(bits)) : double(bits);
      }
    }
  }
};

// From exact results to a register, under the instruction's rounding and clamping modifiers.
struct Packer {
  Packer(Op& op, Type const& type, bool ftz)
      : slot(op.target(type)),
        type(&type),
        rounding(rounding_of(op.option("rn|rz|rm|rp|rna"))),
        ftz(ftz),
        unit(op.flag("sat")),
        relu(op.flag("relu")),
        finite(op.flag("satfinite")) {
    if (type.size == 8 && rounding != Rounding::Nearest) unsupported("directed rounding of .f64");
  }

  void write(Warp& w, Numbers const& numbers) const {
    u64 bits[kLanes] = {};
    for (int i = 0, count = kLanes * type->elements(); i < count; ++i) {
      bits[i % kLanes] |= (type->format ? to_float(numbers[i]) : to_integer(numbers[i]))
                          << (i < kLanes ? 0 : type->bits() / 2);
    }
    w.write(slot, *type, bits);
  }

  u64 to_float(double value) const {
    if (unit) value = value > 0 ? std::min(value, 1.0) : 0;
    if (relu && value <= 0) value = 0;
    if (ftz) value = flushed(value, type->format->smallest_normal);
    return type->format->encode(value, rounding, finite);
  }

  u64 to_integer(double value) const {
    bool const is_signed = type->kind == Type::Signed;
    u64 const largest = ~u64(0) >> (64 - type->bits() + is_signed);
    if (std::isnan(value)) return 0;
    if (value >= double(largest)) return largest;
    if (value <= (is_signed ? -double(largest) - 1 : 0)) return is_signed ? ~largest : 0;
    return is_signed ? u64(s64(value)) : u64(value);
  }

  Slot slot;
  Type const* type;
  Rounding rounding;
  bool ftz, unit, relu, finite;
};

struct Function {
  Text name;
  int operands;
  double (*compute)(double, double, double);
};

#define FUNCTION(name, operands, value) \
  {name, operands, [](double a, double b, double c) -> double { return value; }}

Function const kFunctions[] = {
    FUNCTION("add", 2, sticky_sum(a, b)),
    FUNCTION("sub", 2, sticky_sum(a, -b)),
    FUNCTION("mul", 2, a* b),
    FUNCTION("div", 2, a / b),
    FUNCTION("fma", 3, sticky_sum(a* b, c)),
    FUNCTION("add.f64", 2, a + b),
    FUNCTION("sub.f64", 2, a - b),
    FUNCTION("fma.f64", 3, std::fma(a, b, c)),
    FUNCTION("min", 2, minimum(a, b)),
    FUNCTION("max", 2, maximum(a, b)),
    FUNCTION("min.NaN", 2, std::isunordered(a, b) ? NAN : minimum(a, b)),
    FUNCTION("max.NaN", 2, std::isunordered(a, b) ? NAN : maximum(a, b)),
    FUNCTION("copysign", 2, std::copysign(b, a)),
    FUNCTION("abs", 1, std::fabs(a)),
    FUNCTION("neg", 1, -a),
    FUNCTION("rcp", 1, 1 / a),
    FUNCTION("sqrt", 1, std::sqrt(a)),
    FUNCTION("rsqrt", 1, 1 / std::sqrt(a)),
    FUNCTION("ex2", 1, std::exp2(a)),
    FUNCTION("lg2", 1, std::log2(a)),
    FUNCTION("sin", 1, std::sin(a)),
    FUNCTION("cos", 1, std::cos(a)),
    FUNCTION("tanh", 1, std::tanh(a)),
};

Function const* find_function(Text name) {
  for (Function const& function : kFunctions) {
    if (function.name == name) return &function;
  }
  return nullptr;
}

template <bool Ftz, class... Operands, class Compute>
Step native(Op& op, Compute) {
  return elementwise<float, Operands...>(op, [](Operands... operands) {
    if constexpr (Ftz) return flushed(Compute()(flushed(operands, FLT_MIN)...), FLT_MIN);
    else return Compute()(operands...);
  });
}

// The float32 instructions that attention spends its time on. Empty for the others.
template <bool Ftz>
Step common_f32(Op& op) {
  using F = float;
  if (op.name == "add") return native<Ftz, F, F>(op, std::plus<F>());
  if (op.name == "sub") return native<Ftz, F, F>(op, std::minus<F>());
  if (op.name == "mul") return native<Ftz, F, F>(op, std::multiplies<F>());
  if (op.name == "fma")
    return native<Ftz, F, F, F>(op, [](F a, F b, F c) { return fmaf(a, b, c); });
  if (op.name == "max") return native<Ftz, F, F>(op, [](F a, F b) { return maximum(a, b); });
  if (op.name == "neg") return native<Ftz, F>(op, std::negate<F>());
  // exp2f is slow where it underflows, as it does for every masked score.
  if (op.name == "ex2") return native<Ftz, F>(op, [](F a) { return a < -150 ? 0 : exp2f(a); });
  return nullptr;
}

u32 nearest_bf16(float value) {
  u32 const bits = std::bit_cast<u32>(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Which of less, equal, greater and unordered satisfy a comparison.
enum Outcome : u32 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

u32 accepted_outcomes(Text test) {
  if (test == "nan") return kUnordered;
  if (test == "num") return kLess | kEqual | kGreater;
  u32 const unordered = test.size() == 3 ? kUnordered : 0;
  test = test.substr(0, 2);
  if (test == "eq") return unordered | kEqual;
  if (test == "ne") return unordered | kLess | kGreater;
  bool const or_equal = test[1] == 'e' || test[1] == 's';
  return unordered | (test[0] == 'l' ? kLess : kGreater) | (or_equal ? kEqual : 0);
}

template <class T>
u32 outcome(T a, T b) {
  u32 const ordered = (a < b) * kLess | (a == b) * kEqual | (a > b) * kGreater;
  return ordered ? ordered : kUnordered;
}

}  // namespace

INSTRUCTION(arithmetic,
            "add|sub|mul|div|fma|min|max|copysign|abs|neg|rcp|sqrt|rsqrt|ex2|lg2|"
            "sin|cos|tanh",
            true) {
  op.option("approx|full|rn");
  Type const& type = op.type();
  bool const ftz = op.flag("ftz");
  if (type.name == "f32" && op.modifiers.empty()) {
    if (Step step = ftz ? common_f32<true>(op) : common_f32<false>(op)) return step;
  }
  std::string const name = std::string(op.name) + (op.flag("NaN") ? ".NaN" : "");
  Function const* function = type.size == 8 ? find_function(name + ".f64") : nullptr;
  if (!function && !(function = find_function(name))) unsupported("cannot handle", "NaN");
  Packer const result(op, type, ftz);
  std::vector<Unpacker> operands;
  for (int i = 0; i < function->operands; ++i) operands.push_back({op.source(type), &type, ftz});
  return [=](Warp& w) {
    Numbers x[3] = {};
    for (size_t i = 0; i < operands.size(); ++i) operands[i].read(w, x[i].data());
    for (int i = 0; i < kLanes * result.type->elements(); ++i) {
      x[0][i] = function->compute(x[0][i], x[1][i], x[2][i]);
    }
    result.write(w, x[0]);
  };
}

INSTRUCTION(compare, "setp") {
  u32 const accepted = accepted_outcomes(
      op.require("eq|ne|lt|le|gt|ge|lo|ls|hi|hs|equ|neu|ltu|leu|gtu|geu|num|nan"));
  Text const logic = op.option("and|or|xor");
  Type const& type = op.type();
  bool const ftz = op.flag("ftz"),
             has_second = op.result.statement->operands.find('|') != Text::npos;
  auto const [p, q] = op.target_pair(kPred);
  Unpacker const a{op.source(type), &type, ftz}, b{op.source(type), &type, ftz};
  auto const single = [&, p = p]<class T>(T) -> Step {
    return [=](Warp& w) {
      Plane const *left = w.registers + a.slot, *right = w.registers + b.slot;
      Plane holds;
      for (int i = 0; i < kLanes; ++i) {
        holds[i] = (outcome(lane_as<T>(left, i), lane_as<T>(right, i)) & accepted) != 0;
      }
      w.write(p, holds);
    };
  };
  if (logic.empty() && !has_second && !ftz && type.name == "f32") return single(float());
  if (logic.empty() && !has_second && !type.format) return with_integer(type, single);

  Slot const other = logic.empty() ? kNoSlot : op.source(kPred);
  return [=, p = p, q = q](Warp& w) {
    Numbers x, y;
    a.read(w, x.data()), b.read(w, y.data());
    u64 holds = 0;
    for (int i = 0; i < kLanes * type.elements(); ++i) {
      u64 const left = w.get(a.slot, i % kLanes, type), right = w.get(b.slot, i % kLanes, type);
      u32 const found = type.format                 ? outcome(x[i], y[i])
                        : type.kind == Type::Signed ? outcome<s64>(left, right)
                                                    : outcome(left, right);
      holds |= u64((found & accepted) != 0) << i;
    }
    if (type.elements() == 1) holds |= ~holds << kLanes;
    if (other != kNoSlot) {
      u64 const c = w.get_bits(other) * (1 + (u64(1) << kLanes));
      holds = logic == "and" ? holds & c : logic == "or" ? holds | c : holds ^ c;
    }
    w.write_bits(p, holds), w.write_bits(q, holds >> kLanes);
  };
}

INSTRUCTION(test_class, "testp") {
  Text const test = op.require("finite|infinite|number|notanumber");
  Type const& type = op.type();
  return by_lane(op, kPred, {&type}, [=](u64 bits, s64, s64, s64) {
    double const x = type.format->decode(bits);
    if (test.ends_with("finite")) return test == "finite" ? std::isfinite(x) : std::isinf(x);
    return std::isnan(x) == (test == "notanumber");
  });
}

INSTRUCTION(convert, "cvt") {
  Type const &to = op.type(), &from = op.type();
  if (!to.format && !from.format && !op.flag("sat")) {
    Slot const target = op.target(to), source = op.source(from);
    return [=](Warp& w) {
      u64 values[kLanes];
      for (int i = 0; i < kLanes; ++i) values[i] = w.get(source, i, from);
      w.write(target, to, values);
    };
  }
  if (op.result.statement->opcode == "cvt.rn.bf16x2.f32" && op.flag("rn")) {
    return elementwise<u32, float, float>(
        op, [](float a, float b) { return nearest_bf16(a) << 16 | nearest_bf16(b); });
  }
  Text const whole_modifier = op.option("rni|rzi|rmi|rpi");
  Rounding const whole = rounding_of(whole_modifier);
  bool const to_whole = !whole_modifier.empty(), ftz = op.flag("ftz");
  Packer const result(op, to, ftz && to.name == "f32");
  std::vector<Unpacker> operands;  // of two, the first goes on top
  for (int i = 0; i < to.elements() / from.elements(); ++i) {
    operands.insert(operands.begin(), {op.source(from), &from, ftz && from.name == "f32"});
  }
  return [=](Warp& w) {
    Numbers x;
    for (size_t i = 0; i < operands.size(); ++i) operands[i].read(w, &x[i * kLanes]);
    for (int i = 0; i < kLanes * to_whole; ++i) x[i] = round_to_integer(x[i], whole);
    result.write(w, x);
  };
}
