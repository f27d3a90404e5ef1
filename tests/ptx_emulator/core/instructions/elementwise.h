// The step `d = function(a, b, ...)`, as a loop over lanes that the compiler can vectorise.
#pragma once

#include "../decoder.h"

template <class T>
Type const& type_of() {
  if constexpr (std::is_same_v<T, bool>) return kPred;
  if constexpr (std::is_same_v<T, float>) return *find_type("f32");
  static Type const& integer = integer_type(sizeof(T), std::is_signed_v<T>);
  return integer;
}

template <class T>
T lane_as(Plane const* planes, int lane) {
  if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(planes[0][lane]);
  else if constexpr (sizeof(T) == 8) return planes[0][lane] | u64(planes[1][lane]) << 32;
  else return T(planes[0][lane]);
}

struct Elementwise {
  void (*loop)(Warp&, Elementwise const&);
  Slot target;
  Slot sources[4];

  void operator()(Warp& w) const { loop(w, *this); }
};

template <class Function, class Result, class... Operands>
void elementwise_loop(Warp& w, Elementwise const& step) {
  [&]<size_t... I>(std::index_sequence<I...>) {
    Plane const* const operands[] = {w.registers + step.sources[I]...};
    Plane low, high;
    for (int lane = 0; lane < kLanes; ++lane) {
      Result const result = Function()(lane_as<Operands>(operands[I], lane)...);
      if constexpr (std::is_same_v<Result, float>) low[lane] = std::bit_cast<u32>(result);
      else low[lane] = result;
      if constexpr (sizeof(Result) == 8) high[lane] = u64(result) >> 32;
    }
    w.write(step.target, low);
    if constexpr (sizeof(Result) == 8) w.write(step.target + 1, high);
  }(std::index_sequence_for<Operands...>());
}

// `function` captures nothing.
template <class Result, class... Operands, class Function>
Step elementwise(Op& op, Function) {
  return Elementwise{elementwise_loop<Function, Result, Operands...>,
                     op.target(type_of<Result>()),
                     {op.source(type_of<Operands>())...}};
}

// The same for operands of one PTX type, which may be narrower than the C++ type.
template <class Result, class... Operands, class Function>
Step elementwise(Op& op, Type const& type, Function) {
  return Elementwise{elementwise_loop<Function, Result, Operands...>,
                     op.target(type),
                     {(void(Operands()), op.source(type))...}};
}

// Calls `function` with a zero of the C++ type that stands for an integer type.
template <class Function>
Step with_integer(Type const& type, Function function) {
  bool const is_signed = type.kind == Type::Signed;
  if (type.kind != Type::Float) {
    if (type.size == 2) return is_signed ? function(s16()) : function(u16());
    if (type.size == 4) return is_signed ? function(s32()) : function(u32());
    if (type.size == 8) return is_signed ? function(s64()) : function(u64());
  }
  unsupported("not for the type", type.name);
}

// The same for operations whose low bits depend on neither sign nor width.
template <class Function>
Step with_word(Type const& type, Function function) {
  return type.size == 8 ? function(u64()) : function(u32());
}

// A slow and general form, for rare instructions. Operands arrive extended to 64 bits.
using LaneFunction = std::function<u64(s64, s64, s64, s64)>;
Step by_lane(Op& op, Type const& result, std::vector<Type const*> operands, LaneFunction function);
