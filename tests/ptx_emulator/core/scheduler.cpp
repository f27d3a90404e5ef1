#include "scheduler.h"

#include <utility>

namespace {

// Lanes of one warp that are at the same instruction.
struct Path {
  int pc;
  Lanes lanes;
  Lanes needs = 0;               // lanes that must join before the instruction can run
  std::unique_ptr<Wait> wait{};  // kept until the instruction has resumed
  bool asleep = false;
  Lanes suspended = 0;  // the lanes of an instruction under way
};

struct Runner {
  Warp* warp;
  std::vector<Path> paths;
};

class Scheduler {
 public:
  Scheduler(Program const& program, Schedule const& schedule)
      : program_(program.instructions), schedule_(schedule), random_(schedule.seed.value_or(0)) {}

  void run() {
    while (!runners_.empty() || admit()) {
      if (schedule_.seed) shuffle();
      bool ran = false;
      for (Runner& runner : runners_) ran |= run_warp(runner);
      std::erase_if(runners_, [](Runner const& runner) { return !runner.warp->alive; });
      if (!ran && !runners_.empty() && !unblock()) throw Error{Fault::Deadlock, describe(), ""};
    }
  }

 private:
  bool admit() {
    std::vector<Warp*> const warps = schedule_.start_cluster();
    for (Warp* warp : warps) {
      runners_.push_back({warp, {}});
      runners_.back().paths.push_back({0, warp->alive});
    }
    return !warps.empty();
  }

  void shuffle() {
    for (size_t i = runners_.size(); i > 1; --i) {
      random_ = random_ * 6364136223846793005u + 1442695040888963407u;
      size_t const other = (random_ >> 33) % i;
      if (other != i - 1) std::swap(runners_[i - 1], runners_[other]);
    }
  }

  // With every warp asleep, does the least that may wake one.
  bool unblock() {
    if (wake(Patience::Pause)) return true;
    bool spinning = false;
    for (Runner& runner : runners_) {
      spinning |= std::exchange(runner.warp->may_be_spinning, false);
      for (Path& path : runner.paths) {
        if (path.asleep && path.wait->land && path.wait->land()) return true;
      }
    }
    if (wake(Patience::Predecessor)) return true;
    bool const woke = wake(Patience::Poll);
    if (woke && spinning) admit();
    return woke;
  }

  bool wake(Patience patience) {
    bool any = false;
    for (Runner& runner : runners_) {
      for (Path& path : runner.paths) {
        if (!path.asleep || path.wait->patience != patience) continue;
        path.asleep = false;
        any = true;
      }
    }
    return any;
  }

  std::string describe() const {
    std::string text = "deadlock";
    for (auto const& [warp, paths] : runners_) {
      for (Path const& path : paths) {
        Lanes const absent = path.needs & warp->alive & ~path.lanes;
        text += "\n  " + warp->where(*program_[path.pc].statement) + "\n    waits for ";
        text += path.asleep ? path.wait->reason() : print("lanes %#010x to converge", absent);
      }
    }
    return text;
  }

  bool run_warp(Runner& runner) {
    Warp& warp = *runner.warp;
    bool ran = false;
    try {
      for (; Path* path = next_path(runner); ran = true) {
        path->suspended ? resume(warp, *path) : run_path(runner, *path);
      }
      if (!warp.alive) finish_if_last(*warp.block);
    } catch (Error& error) {
      if (error.location.empty()) error.location = warp.where(*warp.statement);
      throw;
    }
    return ran;
  }

  // Drops exited lanes, merges paths that have met, and picks the earliest that can run.
  Path* next_path(Runner& runner) {
    auto& [warp, paths] = runner;
    auto const is_free = [](Path const& path) { return !path.asleep && !path.suspended; };
    for (Path& path : paths) {
      if (path.asleep && path.wait->ready && path.wait->ready()) path.asleep = false;
      if (path.pc == int(program_.size())) warp->alive &= ~std::exchange(path.lanes, 0);
      for (Path* other = paths.data(); other != &path && is_free(path); ++other) {
        if (other->lanes && other->pc == path.pc && is_free(*other)) {
          other->lanes |= std::exchange(path.lanes, 0);
        }
      }
    }
    std::erase_if(paths, [](Path const& path) { return !path.lanes; });
    Path* earliest = nullptr;
    for (Path& path : paths) {
      bool const can_run = !path.asleep && !(path.needs & warp->alive & ~path.lanes);
      if (can_run && (!earliest || path.pc < earliest->pc)) earliest = &path;
    }
    return earliest;
  }

  // Runs until the path blocks, branches or catches up with another.
  void run_path(Runner& runner, Path& path) {
    Warp& warp = *runner.warp;
    int stop = program_.size();
    for (Path const& other : runner.paths) {
      if (other.pc > path.pc) stop = std::min(stop, other.pc);
    }
    for (path.needs = 0; path.pc < stop; ++path.pc) {
      Instruction const& instruction = program_[path.pc];
      warp.statement = instruction.statement;
      ++warp.steps;
      Lanes lanes = path.lanes;
      if (instruction.guard != kNoSlot) {
        lanes &= warp.get_bits(instruction.guard) ^ instruction.guard_flip;
        if (!lanes) continue;
      }
      if (instruction.jump >= 0) return branch(runner, path, lanes, instruction.jump);
      if (instruction.members != kNoSlot && lanes != warp.alive) {
        Lanes needs = 0;
        for (int lane : Each{lanes}) needs |= warp.get(instruction.members, lane) & warp.alive;
        if (needs & ~path.lanes) {
          path.needs = needs;
          return;
        }
        if (needs & ~lanes) fail(Fault::Misuse, "the guard turns off lanes that must take part");
      }
      if (lanes != warp.lanes) warp.select(lanes);
      instruction.step(warp);
      if (warp.wait) return suspend(warp, path);
    }
  }

  static void suspend(Warp& warp, Path& path) {
    path.wait = std::move(warp.wait);
    path.asleep = true;
    path.suspended = warp.lanes;
  }

  void resume(Warp& warp, Path& path) {
    warp.statement = program_[path.pc].statement;
    warp.select(std::exchange(path.suspended, 0));
    if (path.wait->then) path.wait->then(warp);
    if (warp.wait) return suspend(warp, path);
    ++path.pc;
  }

  void branch(Runner& runner, Path& path, Lanes taken, int target) {
    Warp& warp = *runner.warp;
    Path rest{path.pc + 1, path.lanes & ~taken};
    if (target <= path.pc && warp.steps >= warp.turn_ends) {
      if (warp.steps > schedule_.max_steps) {
        fail(Fault::Deadlock, "still looping after max_steps=%lu instructions",
             schedule_.max_steps);
      }
      warp.turn_ends = warp.steps + kTimeSlice;
      path.wait = std::make_unique<Wait>(Wait{.patience = Patience::Poll});
      path.asleep = true;
    }
    path.pc = target;
    path.lanes = taken;
    if (rest.lanes) runner.paths.push_back(std::move(rest));
  }

  // Frees a block's shared memory and completes its bulk stores, which fault if still reading.
  static void finish_if_last(Block& block) {
    for (auto const& warp : block.warps) {
      if (warp->alive) return;
    }
    block.shared.alive = false;
    for (auto const& warp : block.warps) {
      warp->bulk_reads.retire(kAllLanes, -1);
      warp->bulk_writes.retire(kAllLanes, -1);
    }
    for (auto const& [address, barrier] : block.mbarriers) {
      while (barrier->bulk_loads) barrier->land();  // a load that nothing waited for faults too
    }
  }

  std::vector<Instruction> const& program_;
  Schedule const& schedule_;
  std::vector<Runner> runners_;
  u64 random_;
};

}  // namespace

void run(Program const& program, Schedule const& schedule) { Scheduler(program, schedule).run(); }
