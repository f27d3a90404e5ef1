// Control flow, exchanges between the lanes of a warp, and instructions with no effect here.
#include "../decoder.h"
#include "reductions.h"

INSTRUCTION(no_effect,
            "fence|membar|wgmma.fence|setmaxnreg|griddepcontrol.launch_dependents|"
            "nanosleep|prefetch.tensormap|prefetchu|cp.async.bulk.prefetch") {
  op.modifiers.clear();
  op.operands.clear();
  return [](Warp&) {};
}

// Any lane's fence counts for its whole warp.
INSTRUCTION(fence_async_proxy, "fence.proxy.async") {
  Space const space = op.space();
  return [=](Warp& w) {
    if (space != Space::Global) w.clock.fence();
    if (space == Space::Global || space == Space::Generic) w.clock.has_unfenced_acquire = false;
  };
}

INSTRUCTION(create_policy, "createpolicy") {
  Slot const target = op.target(kU64);
  no_effect(op);
  return [=](Warp& w) { w.write_all(target, 0), w.write_all(target + 1, 0); };
}

// The predecessor ends as late as it can, so that any warp that does not wait for it shows.
INSTRUCTION(wait_for_predecessor, "griddepcontrol.wait") {
  return [](Warp& w) {
    if (!w.block->predecessor_running) return;
    w.sleep({.patience = Patience::Predecessor,
             .then = [](Warp& w) { w.block->predecessor_running = false; }});
  };
}

INSTRUCTION(branch, "bra|ret|exit") {
  op.result.jump = op.name == "bra" ? op.label() : op.program.body.statements.size();
  return [](Warp&) {};
}

INSTRUCTION(trap, "trap") {
  return [](Warp&) { fail(Fault::Misuse, "the kernel trapped"); };
}

INSTRUCTION(sync_warp, "bar.warp.sync") {
  op.converge(op.take());
  return [](Warp&) {};
}

INSTRUCTION(active_mask, "activemask") {
  Slot const target = op.target(op.type());
  return [=](Warp& w) { w.write_all(target, w.lanes); };
}

INSTRUCTION(shuffle, "shfl") {
  char const mode = op.require("up|down|bfly|idx")[0];
  Type const& type = op.type();
  auto const [target, target_valid] = op.target_pair(type);
  Slot const value = op.source(type), operand = op.source(kS32), control = op.source(kS32);
  op.converge(op.take());
  return [=, target = target, target_valid = target_valid](Warp& w) {
    Plane result, valid;
    for (int lane = 0; lane < kLanes; ++lane) {
      int const b = w.get(operand, lane) & 31, segment = w.get(control, lane) >> 8 & 31;
      int const bound = (lane & segment) | (w.get(control, lane) & 31 & ~segment);
      int from = mode == 'i'   ? (lane & segment) | (b & ~segment)
                 : mode == 'b' ? lane ^ b
                 : mode == 'u' ? lane - b
                               : lane + b;
      valid[lane] = mode == 'u' ? from >= bound : from <= bound;
      if (!valid[lane]) from = lane;
      result[lane] = w.get(value, from) | ~w.lane_masks[from];  // an absent lane gives NaN
    }
    w.write(target, result), w.write(target_valid, valid);
  };
}

INSTRUCTION(vote, "vote") {
  Text const mode = op.require("all|any|uni|ballot");
  Slot const target = op.target(op.type()), predicate = op.source(kPred);
  Slot const members = op.converge(op.take());
  bool const counts = mode == "ballot", if_all = mode == "all" || mode == "uni";
  bool const if_some = mode == "any", if_none = mode == "uni";
  return [=](Warp& w) {
    Lanes const votes = w.get_bits(predicate);
    Plane result;
    for (int lane = 0; lane < kLanes; ++lane) {
      Lanes const voters = w.get(members, lane) & w.lanes, ballot = votes & voters;
      bool const holds = (if_all && ballot == voters) || (ballot ? if_some : if_none);
      result[lane] = counts ? ballot : holds;
    }
    w.write(target, result);
  };
}

INSTRUCTION(match_any, "match.any") {
  Type const& type = op.type();
  Slot const target = op.target(kU32), value = op.source(type), members = op.converge(op.take());
  return [=](Warp& w) {
    Plane result{};
    for (int lane : Each{w.lanes}) {
      for (int other : Each{w.get(members, lane) & w.lanes}) {
        result[lane] |= Lanes(w.get(value, other, type) == w.get(value, lane, type)) << other;
      }
    }
    w.write(target, result);
  };
}

INSTRUCTION(elect, "elect") {
  auto const [target, target_elected] = op.target_pair(kU32);
  Slot const members = op.converge(op.take());
  return [=, target = target, target_elected = target_elected](Warp& w) {
    Plane leader, elected;
    for (int lane = 0; lane < kLanes; ++lane) {
      leader[lane] = *Each{w.get(members, lane) & w.lanes};
      elected[lane] = leader[lane] == u32(lane);
    }
    w.write(target, leader), w.write(target_elected, elected);
  };
}

INSTRUCTION(reduce_lanes, "redux") {
  Text const name = op.require("add|min|max|and|or|xor");
  Type const& type = op.type();
  Slot const target = op.target(type), value = op.source(type), members = op.converge(op.take());
  return [=](Warp& w) {
    u64 totals[kLanes] = {};
    for (int lane : Each{w.lanes}) {
      totals[lane] = w.get(value, lane, type);
      for (int other : Each{w.get(members, lane) & w.lanes & ~(1u << lane)}) {
        totals[lane] = reduce_integers(name, true, totals[lane], w.get(value, other, type));
      }
    }
    w.write(target, type, totals);
  };
}
