// Runs warps: divergence, reconvergence, waiting and deadlock.
//
// A warp runs until it blocks. Copies land only when no warp can run and one is waiting for them.
// Clusters run in turn, except that the next one starts early while a warp spins on global memory.
#pragma once

#include "decoder.h"

struct Schedule {
  u64 max_steps;            // for each warp
  std::optional<u32> seed;  // shuffles the order of warps
  // The next cluster's warps, or none when the grid is exhausted or no more can be resident.
  std::function<std::vector<Warp*>()> start_cluster;
};

void run(Program const& program, Schedule const& schedule);
