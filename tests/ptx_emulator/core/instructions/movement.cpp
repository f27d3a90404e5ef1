// Moves, loads, stores, atomics and address conversions.
#include <utility>

#include "elementwise.h"
#include "reductions.h"
#include "vectors.h"

// A loop around this access may be waiting for another warp or block, so it gives way to them.
static void give_way(Warp& w) {
  w.turn_ends = 0;
  w.may_be_spinning = true;
}

static std::vector<Slot> planes_of(Vector const& vector) {
  std::vector<Slot> planes;
  for (Slot slot : vector.slots) {
    planes.push_back(slot);
    if (vector.type->size == 8) planes.push_back(slot + 1);
  }
  return planes;
}

static void move_plane(Warp& w, Slot to, Slot from) {
  w.write(to, w.registers[from]);
  if (!w.wgmmas.empty()) w.wgmmas.moved(w.registers[from], to);
}

INSTRUCTION(move, "mov") {
  Type const& type = op.type();
  auto const element_type = [&]() -> Type const& {
    size_t const count = op.operands.empty() ? 1 : split(trim(op.operands[0], "{}")).size();
    return count <= 1 ? type : integer_type(type.size / count);
  };
  Type const& to_type = element_type();
  Vector const to(to_type, op.targets(to_type));
  Type const& from_type = element_type();
  Vector const from(from_type, op.sources(from_type));
  std::vector<Slot> const targets = planes_of(to), sources = planes_of(from);
  if (targets.size() == 1 && sources.size() == 1) {
    return [target = targets[0], source = sources[0]](Warp& w) { move_plane(w, target, source); };
  }
  if (to_type.size >= 4 && from_type.size >= 4) {
    return [=](Warp& w) {
      for (size_t i = 0; i < targets.size(); ++i) move_plane(w, targets[i], sources[i]);
    };
  }
  return [=](Warp& w) {
    u8 bytes[Vector::kMaxBytes];
    for (int lane : Each{w.lanes}) from.gather(w, lane, bytes), to.scatter(w, lane, bytes);
  };
}

// For a relaxed load or a prefetch, which may precede griddepcontrol.wait.
static auto locate_early(Warp& w, Address const& address, int size) {
  bool const was_running = std::exchange(w.block->predecessor_running, false);
  auto const places = w.locate(address, w.lanes, size, false);
  w.block->predecessor_running = was_running;
  return places;
}

// What an early load may see, as the predecessor may still write. A third of the warps read the
// truth, a third one wrong bit in one word of every four, and a third noise.
static u32 garbled(Warp const& w, u32 lane, u32 word) {
  u32 const warp = w.block->index[0] * 5 + w.index;
  u32 const noise = (warp + word + 1) * 2654435761u;
  if (warp % 3 == 1) return lane % 4 == noise >> 30 ? word ^ 1u << (noise >> 20) % 20 : word;
  return warp % 3 ? noise : word;
}

INSTRUCTION(prefetch, "prefetch") {
  op.option("L1|L2");
  Address const address = op.address(op.space());
  return [=](Warp& w) { locate_early(w, address, 1); };
}

INSTRUCTION(load, "ld|ldu") {
  op.option("v2|v4");
  Space const space = op.space();
  Type const& type = op.type();
  Vector const to(type, op.targets(type));
  Address const address = op.address(space);
  bool const acquires = op.flag("acquire"), is_relaxed = op.flag("relaxed");
  bool const may_spin = acquires || is_relaxed || op.flag("volatile");
  bool const may_be_early = is_relaxed && space == Space::Global && to.size() == 4;
  return [=](Warp& w) {
    if (may_be_early && w.block->predecessor_running) {
      auto const places = locate_early(w, address, 4);
      for (int lane : Each{w.lanes}) {
        u32 word;
        memcpy(&word, places[lane], 4);
        word = garbled(w, lane, word);
        to.scatter(w, lane, reinterpret_cast<u8*>(&word));
      }
      return;
    }
    auto const places = w.locate(address, w.lanes, to.size(), false);
    for (int lane : Each{w.lanes}) to.scatter(w, lane, places[lane]);
    if (acquires && space == Space::Global) w.clock.has_unfenced_acquire = true;
    if (may_spin) give_way(w);
  };
}

INSTRUCTION(store, "st") {
  op.option("v2|v4");
  Address const address = op.address(op.space());
  Type const& type = op.type();
  Vector const from(type, op.sources(type));
  return [=](Warp& w) {
    auto const places = w.locate(address, w.lanes, from.size(), true);
    for (int lane : Each{w.lanes}) from.gather(w, lane, places[lane]);
  };
}

INSTRUCTION(atomic, "atom|red") {
  op.option("v2|v4|v8");
  op.option("noftz");
  Text const name = op.require(kReductions);
  Space const space = op.space();
  Type const& type = op.type();
  std::optional<Vector> old, swap;
  if (op.name == "atom") old.emplace(type, op.targets(type));
  Address const address = op.address(space);
  Vector const operand(type, op.sources(type));
  if (name == "cas") swap.emplace(type, op.sources(type));
  return [=](Warp& w) {
    auto const places = w.locate(address, w.lanes, operand.size(), true);
    for (int lane : Each{w.lanes}) {
      u8 first[Vector::kMaxBytes], second[Vector::kMaxBytes];
      operand.gather(w, lane, first);
      if (swap) swap->gather(w, lane, second);
      if (old) old->scatter(w, lane, places[lane]);
      reduce_bytes(name, type, places[lane], first, operand.size(), swap ? second : nullptr);
    }
    if (old) give_way(w);
  };
}

INSTRUCTION(convert_address, "cvta") {
  u64 const start = window_start(op.space());
  u64 const offset = op.flag("to") ? -start : start;
  Type const& type = op.type();
  return by_lane(op, type, {&type}, [=](u64 a, s64, s64, s64) { return a + offset; });
}

INSTRUCTION(is_in_space, "isspacep") {
  u64 const wanted = window_start(op.space()) / kWindow,
            last = window_start(Space::Const) / kWindow;
  return by_lane(op, kPred, {&kU64}, [=](u64 address, s64, s64, s64) {
    return wanted ? address / kWindow == wanted : address / kWindow > last;
  });
}

INSTRUCTION(map_to_block, "mapa") {
  op.space();
  Type const& type = op.type();
  Slot const target = op.target(type), address = op.source(type), rank = op.source(kU32);
  return [=](Warp& w) {
    u64 mapped[kLanes] = {};
    for (int lane : Each{w.lanes}) {
      u32 const wanted = w.get(rank, lane);
      if (wanted >= w.block->cluster->size()) {
        fail(Fault::Misuse, "the cluster has no block of rank %u", wanted);
      }
      mapped[lane] = (w.get(address, lane, type) & ~kRankMask) | wanted << kRankShift;
    }
    w.write(target, type, mapped);
  };
}

INSTRUCTION(rank_of_address, "getctarank") {
  op.space();
  return by_lane(op, kU32, {&op.type()},
                 [](u64 address, s64, s64, s64) { return (address & kRankMask) >> kRankShift; });
}
