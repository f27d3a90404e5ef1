// The Ampere forward pass: one block for each tile of queries, whose warps divide its rows.
//
// K and V have one buffer each. V arrives while K is multiplied, and the next K while V is. Every
// option is a run-time branch that a whole warp takes or skips, around one copy of the products.

#include "variant.h"

#include "../common/output.cuh"
#include "../common/paging.cuh"
#include "../common/scores.cuh"

namespace aot {

using Format = cute::conditional_t<kIsBFloat16, BFloat16, Float16>;
using QueryTile = Tile<kTileRows, kHeadDim, kWarps, InOrder>;
using KeyTile = Tile<kTileKeys, kHeadDim, kWarps, EightToALane>;
using ValueTile = Tile<kTileKeys, kValueDim, kWarps, EightToALane>;

constexpr int kWarpRows = QueryTile::kWarpRows, kLaneRows = kWarpRows / 8;
using Scores = Fragment<kLaneRows, kTileKeys / 4>;

// What only the general step and the epilogue need waits here, and not in registers.
struct Task {
  Work work;
  Scales scales;
  Span wanted;  // the keys that some row sees
  Span dense;   // the tiles of keys that are loaded with no checks
  struct {
    Span seen, unmasked;  // the tiles of keys that some, and that all, of its rows see whole
  } warps[kWarps];
};

struct alignas(128) Shared {
  char queries[QueryTile::kBytes];  // later the output
  char keys[KeyTile::kBytes];
  char values[ValueTile::kBytes];
  Task task;
};
static_assert(sizeof(Shared) == kSharedBytes);

CUTE_DEVICE void start_queries(QueryTile tile, Parameters const& p, Work const& work,
                               Thread thread) {
  Row const row = work.row(p, QueryTile::addressed_row(thread));
  int64_t const index = work.sequence.batch * p.q_batch_stride + row.place * p.q_row_stride +
                        row.head * p.q_head_stride;
  char const* source = reinterpret_cast<char const*>(p.q) + 2 * index;
  tile.gather<2>(thread, row.has_query ? source : nullptr, p.key_width);
}

CUTE_DEVICE void forward(Parameters const& p, Shared& shared) {
  Thread const thread;
  Work work;
  if (!find_work(work, p, thread)) return;

  // Tiles of keys: those of the block, those that it loads with no checks, those that this warp
  // multiplies, and those that it need not mask.
  Reach const block_reach = reach_of_rows(p, work, 0, kTileRows);
  Span const wanted = block_reach.some;
  Span const tiles = share_of_split(tiles_touching<kTileKeys>(wanted), work.split, p.splits);
  bool const is_dense = !p.page_table && p.kv_bytes == 2 && p.key_width == kHeadDim &&
                        p.value_width == kValueDim;
  Span const dense = is_dense ? tiles_inside<kTileKeys>(wanted) : Span{};

  QueryTile const queries{shared.queries};
  KeyLoader<Format, KeyTile> const keys(
      {reinterpret_cast<char const*>(p.k), p.k_batch_stride, p.k_row_stride, p.k_head_stride,
       p.key_width},
      {shared.keys}, work, thread);
  KeyLoader<Format, ValueTile> const values(
      {reinterpret_cast<char const*>(p.v), p.v_batch_stride, p.v_row_stride, p.v_head_stride,
       p.value_width},
      {shared.values}, work, thread);
  if (!tiles.empty()) {
    start_queries(queries, p, work, thread);
    keys.start(p, work, wanted, (tiles.end - 1) * kTileKeys);
  }

  Scales const scales = read_scales(p, work);
  Task& task = shared.task;
  int const warp = __shfl_sync(kAllLanes, thread.warp, 0);
  Reach const reach = reach_of_rows(p, work, warp * kWarpRows, kWarpRows);
  Span const seen = tiles_touching<kTileKeys>(reach.some);
  Span const unmasked = tiles_inside<kTileKeys>(reach.all);
  if (!(kVariant & 4) && threadIdx.x < kWarps) {
    Reach const reach = reach_of_rows(p, work, threadIdx.x * kWarpRows, kWarpRows);
    task.warps[threadIdx.x] = {tiles_touching<kTileKeys>(reach.some),
                               tiles_inside<kTileKeys>(reach.all)};
  }
  if (threadIdx.x == 0) task.work = work, task.scales = scales, task.wanted = wanted, task.dense = dense;
  __syncthreads();
  auto const start = [&](auto const& loader, int tile) {
    if ((kVariant & 4 ? dense.holds(tile) : uniform(task.dense.holds(tile)))) {
      loader.start_dense(thread, tile * kTileKeys);
    } else {
      loader.start(p, task.work, task.wanted, tile * kTileKeys);
    }
  };

  Operand<kLaneRows> held[kHeadDim / 16];
  if constexpr (kHoldsQueries) {
    await_copies();
    __syncwarp();
    CUTE_UNROLL
    for (int step = 0; step < kHeadDim / 16; ++step) {
      held[step] = query_operand(thread, queries, step);
    }
  }

  bool const is_modified = has_modifiers(p, scales.score);
  Softmax<kLaneRows> softmax(is_modified ? 1 : scales.score);
  Fragment<kLaneRows, kValueDim / 4> output = {};

  auto const multiply_keys = [&](Scores& scores) {
    CUTE_UNROLL
    for (int step = 0; step < kHeadDim / 16; ++step) {
      auto const operand = kHoldsQueries ? held[step] : query_operand(thread, queries, step);
      add_scores<Format>(scores, thread, operand, keys.tile, step);
    }
  };
  auto const multiply_values = [&](Scores& scores) {
    CUTE_UNROLL
    for (int step = 0; step < kTileKeys / 16; ++step) {
      softmax.exponentiate(scores, step);
      add_values<Format>(output, thread, weight_operand<Format>(scores, step), values.tile, step);
    }
  };

  // Plain tiles need no option at all, and neither does the load of the tile after them.
  Span plain = tiles_inside<kTileKeys>(block_reach.all);
  plain.begin = max(plain.begin, dense.begin > tiles.begin ? dense.begin + 1 : tiles.begin);
  bool const has_idle_warp = reach_of_rows(p, work, kTileRows - kWarpRows, 1).some.empty();
  if (is_modified || !is_dense || has_idle_warp || (kVariant & 1)) plain = {};

  // Backwards, since the keys nearest a causal query tend to hold its maximum.
  CUTE_NO_UNROLL
  for (int tile = tiles.end - 1; tile >= tiles.begin;) {
    if (plain.holds(tile)) {
      CUTE_NO_UNROLL
      do {
        Scores scores = {};
        await_copies();
        __syncthreads();
        values.start_dense(thread, tile * kTileKeys);
        multiply_keys(scores);
        if constexpr (!(kVariant & 2)) softmax.observe(scores, output);
        await_copies();
        __syncthreads();
        if (tile > tiles.begin) keys.start_dense(thread, (tile - 1) * kTileKeys);
        if constexpr (kVariant & 2) softmax.observe(scores, output);
        multiply_values(scores);
      } while (--tile >= plain.begin);
      continue;
    }

    Scores scores = {};
    auto const own = task.warps[Thread{}.warp];
    bool const is_seen = (kVariant & 4 ? seen.holds(tile) : uniform(own.seen.holds(tile))), is_masked = kVariant & 4 ? !unmasked.holds(tile) : uniform(!own.unmasked.holds(tile));
    keys.finish(p);
    start(values, tile);
    if (is_seen) {
      multiply_keys(scores);
      int const first_key = tile * kTileKeys;
      if ((is_modified)) modify_scores<Format>(scores, p, task.work, task.scales.score, first_key);
      if ((is_masked)) apply_mask(scores, p, task.work, first_key);
      if constexpr (!(kVariant & 2)) softmax.observe(scores, output);
    }
    values.finish(p);
    if (tile > tiles.begin) start(keys, tile - 1);
    if (is_seen) { if constexpr (kVariant & 2) softmax.observe(scores, output); multiply_values(scores); }
    --tile;
  }

  finish_rows(output, softmax, p, task.work, task.scales.output);
  if (p.splits > 1) {
    store_partial(output, p, task.work);
  } else {
    store_output<Format>(output, p, task.work, queries);
  }
}

}  // namespace aot

__device__ __forceinline__ void run(Parameters const& parameters) {
  extern __shared__ aot::Shared shared[];
  aot::forward(parameters, shared[0]);
}
