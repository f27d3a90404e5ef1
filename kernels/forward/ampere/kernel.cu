// The Ampere forward pass: a thread block takes one tile of queries, and its warps divide the rows.
//
// Blocks of keys are visited backwards. The general loop has every option as a branch that a whole
// warp takes or skips. The plain loop, where there is one, then takes the blocks that need none.
//
// With one stage, V arrives while K is multiplied and the next K while V is: two barriers a block.
// With two, the next K and V arrive together: one barrier a block.

#include "forward/ampere/dropout.cuh"
#include "forward/ampere/output.cuh"
#include "forward/ampere/paging.cuh"
#include "forward/ampere/scores.cuh"
#include "forward/ampere/search.cuh"
#include "variant.h"

namespace aot {

using Format = cute::conditional_t<kIsBFloat16, BFloat16, Float16>;
using QueryTile = Tile<kTileRows, kHeadDim, kWarps, InOrder>;
using KeyTile = Tile<kTileKeys, kHeadDim, kWarps, EightToALane>;
using ValueTile = Tile<kTileKeys, kValueDim, kWarps, EightToALane>;

constexpr int kWarpRows = QueryTile::kWarpRows, kLaneRows = kWarpRows / 8;
constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes;

// Queries that move to registers lie over the second stage. The output leaves through their tile.
constexpr bool kOverlaysQueries = kHoldsQueries && kStages == 2;
constexpr int kQueryOffset = (kStages - kOverlaysQueries) * kStageBytes;

// What only rare branches and the epilogue need waits in shared memory, and not in registers.
struct Task {
  Work work;
  Scales scales;
  Span wanted;  // the keys that some row sees
};

struct alignas(128) Shared {
  char tiles[cute::max(kStages * kStageBytes, kQueryOffset + QueryTile::kBytes)];
  Task task;
};
// With dropout, a DropoutRow for each row of the tile follows.
static_assert(sizeof(Shared) + kHasDropout * kTileRows * sizeof(DropoutRow) == kSharedBytes);

// A tile's blocks of keys, as spans of their numbers, and the order in which it visits them.
struct KeyWalk {
  Span all;
  Span dense;     // loaded with no checks
  Span plain;     // dense, unmasked and unmodified for every warp; {0, 0} if there are none
  Span seen;      // by some row of this warp
  Span unmasked;  // for all rows of this warp

  // Returns the first block to visit of those below `end`. The plain ones come last.
  CUTE_DEVICE int next(int end) const {
    int const block = plain.holds(end - 1) ? plain.first - 1 : end - 1;
    return all.holds(block) ? block : plain.end - 1;
  }
};

CUTE_DEVICE KeyWalk plan_walk(Parameters const& p, Work const& work, RowKeys seen,
                              bool is_modified) {
  KeyWalk walk{};
  walk.all = blocks_of_split(blocks_touching<kTileKeys>(seen.any), work.split, work.splits.count);
  int const warp = __shfl_sync(kAllLanes, Thread{}.warp, 0);  // so the compiler knows it is uniform
  RowKeys const own = keys_of_rows(p, work, warp * kWarpRows, kWarpRows);
  walk.seen = blocks_touching<kTileKeys>(own.any);
  walk.unmasked = blocks_inside<kTileKeys>(own.all);
  if (p.page_table || p.kv_bytes != 2 || p.key_width != kHeadDim || p.value_width != kValueDim) {
    return walk;
  }
  walk.dense = blocks_inside<kTileKeys>(seen.any);
  Span const whole = blocks_inside<kTileKeys>(seen.all);
  Span const plain{max(whole.first, walk.all.first), min(whole.end, walk.all.end)};
  bool const has_idle_warp = keys_of_rows(p, work, kTileRows - kWarpRows, 1).any.empty();
  // Under a window, the plain blocks would come after the masked blocks to their left.
  bool const is_allowed = !is_modified && !(p.keeps_order && plain.first > walk.all.first);
  if (kHasPlainLoop && is_allowed && !has_idle_warp && !plain.empty()) walk.plain = plain;
  return walk;
}

CUTE_DEVICE void start_queries(QueryTile tile, Parameters const& p, Work const& work,
                               Thread thread) {
  Row const row = work.row(p, QueryTile::addressed_row(thread));
  int64_t const index = work.sequence.batch * p.q_batch_stride + row.place * p.q_row_stride +
                        row.head * p.q_head_stride;
  tile.gather<2>(thread, row.has_query ? p.q + 2 * index : nullptr, p.key_width);
}

CUTE_DEVICE void forward(Parameters const& p, Shared& shared) {
  Thread const thread;
  Work work;
  if (!find_work(work, p, thread)) return;
  Scales const scales = read_scales(p, work);
  bool const is_modified = has_modifiers(p, scales.score);
  RowKeys const seen = keys_of_rows(p, work, 0, kTileRows);
  KeyWalk const walk = plan_walk(p, work, seen, is_modified);

  uint32_t const first_stage = cute::cast_smem_ptr_to_uint(shared.tiles);
  uint32_t stage = first_stage;
  QueryTile const queries{first_stage + kQueryOffset};
  KeyLoader<KeyTile> const keys(key_array(p), work, thread);
  KeyLoader<ValueTile> const values(value_array(p), work, thread);

  BlockSearch<kTileKeys> search{walk.all.end};
  int block = kHasPatterns ? search.next(p, work, walk.all.first) : walk.next(walk.all.end);
  if (block != kNoBlock) {
    start_queries(queries, p, work, thread);
    keys.start({stage}, p, work, seen.any, block);
    if (kStages == 2) values.start({stage + KeyTile::kBytes}, p, work, seen.any, block);
  }
  if (threadIdx.x == 0) shared.task = {work, scales, seen.any};
  DropoutRow* const dropout_rows = reinterpret_cast<DropoutRow*>(&shared + 1);
  if (kHasDropout && p.drop_threshold && threadIdx.x < kTileRows) {
    dropout_rows[threadIdx.x] = dropout_row(p, work, threadIdx.x);
  }
  __syncthreads();
  Task const& task = shared.task;

  Operand<kLaneRows> held[kHeadDim / 16];
  if constexpr (kHoldsQueries) {
    await_copies();
    __syncwarp();  // a warp loaded its own rows
    CUTE_UNROLL
    for (int step = 0; step < kHeadDim / 16; ++step) {
      held[step] = query_operand(thread, queries, step);
    }
  }

  Softmax<kLaneRows> softmax(is_modified ? 1 : scales.score);
  Fragment<kLaneRows, kValueDim / 4> output = {};

  // Multiplies `block`, and starts to load `next`.
  auto const visit = [&](auto is_plain, int next) {
    auto const start = [&](auto const& loader, uint32_t address, int index) {
      if (is_plain || walk.dense.holds(index)) {
        loader.start_dense({address}, thread, index);
      } else {
        loader.start({address}, p, task.work, task.wanted, index);
      }
    };
    bool const is_fp8 = !is_plain && p.kv_bytes == 1;
    bool is_seen = is_plain || walk.seen.holds(block), is_unmasked = walk.unmasked.holds(block);
    if (kHasPatterns && is_seen) {
      Kept const kept = kept_in_warp<kWarpRows>(p, task.work, block * kTileKeys);
      is_seen = kept.by_any, is_unmasked &= kept.by_all;
    }
    KeyTile const key_tile{stage};
    ValueTile const value_tile{stage + KeyTile::kBytes};

    // Past this barrier, K is whole and every warp is done with the block before.
    await_copies();
    if (is_fp8) {
      key_tile.widen<Format>(Thread{});
      if (kStages == 2) value_tile.widen<Format>(Thread{});
    }
    __syncthreads();
    if constexpr (kStages == 1) {
      start(values, value_tile.address, block);
    } else {
      stage = 2 * first_stage + kStageBytes - stage;
      if (next != kNoBlock) {
        start(keys, stage, next);
        start(values, stage + KeyTile::kBytes, next);
      }
    }

    // The scores are set on every path, or ptxas keeps their registers for the whole loop.
    Fragment<kLaneRows, kTileKeys / 4> scores = {};
    if (is_seen) {
      CUTE_UNROLL
      for (int step = 0; step < kHeadDim / 16; ++step) {
        auto const operand = kHoldsQueries ? held[step] : query_operand(thread, queries, step);
        add_scores<Format>(scores, thread, operand, key_tile, step);
      }
      if constexpr (!is_plain) {
        int const first_key = block * kTileKeys;
        if (is_modified) modify_scores<Format>(scores, p, task.work, task.scales.score, first_key);
        if (!is_unmasked) apply_mask(scores, p, task.work, first_key);
      }
      softmax.advance(scores, output);
    }

    if constexpr (kStages == 1) {  // past this barrier, V is whole and every warp is done with K
      await_copies();
      if (is_fp8) value_tile.widen<Format>(Thread{});
      __syncthreads();
      if (next != kNoBlock) start(keys, stage, next);
    }

    auto const add_block = [&](auto const& drop) {
      CUTE_UNROLL
      for (int step = 0; step < kTileKeys / 16; ++step) {
        softmax.exponentiate(scores, step);
        drop(step);
        add_values<Format>(output, thread, weight_operand<Format>(scores, step), value_tile, step);
      }
    };
    if (kHasDropout && is_seen && p.drop_threshold) {
      Dropout<kLaneRows> const dropout(dropout_rows, block * kTileKeys);
      add_block([&](int step) { dropout.drop(scores, p, step); });
    } else if (is_seen) {
      add_block([](int) {});
    }
    block = next;
  };

  CUTE_NO_UNROLL
  while (block != walk.plain.end - 1) {
    visit(cute::false_type{},
          kHasPatterns ? search.next(p, task.work, walk.all.first) : walk.next(block));
  }
  if constexpr (kHasPlainLoop) {
    CUTE_NO_UNROLL
    while (block != kNoBlock) {
      visit(cute::true_type{}, block > walk.plain.first ? block - 1 : kNoBlock);
    }
  }

  finish_rows(output, softmax, p, task.work, task.scales.output);
  if (task.work.splits.count > 1) {
    store_partial(output, p, task.work);
  } else {
    if (kOverlaysQueries) __syncthreads();
    store_output<Format>(output, p, task.work, queries);
  }
}

}  // namespace aot

__device__ __forceinline__ void run(Parameters const& parameters) {
  extern __shared__ aot::Shared shared[];
  aot::forward(parameters, shared[0]);
}
