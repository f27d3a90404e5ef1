// Integer names, lanes and errors.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using Text = std::string_view;
using Bytes = std::vector<u8>;

using Lanes = u32;  // a set of a warp's lanes, as bits
constexpr int kLanes = 32;
constexpr Lanes kAllLanes = ~0u;
constexpr u8 kPoison = 0xFF;  // NaN in every floating-point format

// `for (int lane : Each{lanes})`
struct Each {
  Lanes rest;
  Each begin() const { return *this; }
  Each end() const { return {0}; }
  bool operator==(Each const&) const = default;
  int operator*() const { return std::countr_zero(rest); }
  void operator++() { rest &= rest - 1; }
};

// 32 bits for each lane. A 64-bit register is two planes, the low one first.
struct alignas(32) Plane {
  u32 lane[kLanes];
  u32& operator[](int index) { return lane[index]; }
  u32 operator[](int index) const { return lane[index]; }
};
using Slot = u32;  // a plane's place in the register file

enum class Fault { Misuse = 1, Memory, Deadlock, Unsupported };  // errors.py has a class for each

struct Error {
  Fault fault;
  std::string message;
  std::string location;
};

[[gnu::format(printf, 1, 2)]] std::string print(char const* pattern, ...);
[[noreturn, gnu::format(printf, 2, 3)]] void fail(Fault fault, char const* pattern, ...);
[[noreturn]] void unsupported(char const* problem, Text subject = "");
