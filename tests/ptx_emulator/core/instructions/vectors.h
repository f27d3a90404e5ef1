// A vector operand, as the bytes that it has in memory.
#pragma once

#include "../decoder.h"

struct Vector {
  static constexpr int kMaxBytes = 32;
  Type const* type;
  std::vector<Slot> slots;

  Vector(Type const& type, std::vector<Slot> slots) : type(&type), slots(std::move(slots)) {
    if (size() == 0 || size() > kMaxBytes) unsupported("a vector of this size");
  }

  int size() const { return type->size * slots.size(); }

  void gather(Warp const& w, int lane, u8* bytes) const {
    for (Slot slot : slots) {
      u64 const value = type->size == 8 ? w.get64(slot, lane) : w.get(slot, lane);
      type->size == 4 ? memcpy(bytes, &value, 4) : memcpy(bytes, &value, type->size);
      bytes += type->size;
    }
  }

  void scatter(Warp& w, int lane, u8 const* bytes) const {
    for (Slot slot : slots) {
      u64 value = 0;
      type->size == 4 ? memcpy(&value, bytes, 4) : memcpy(&value, bytes, type->size);
      w.registers[slot][lane] = type->extend(value);
      if (type->size == 8) w.registers[slot + 1][lane] = value >> 32;
      bytes += type->size;
    }
  }
};
