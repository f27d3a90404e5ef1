// Which keys a query sees: the twin of common/mask.py. Keys count from the start of their sequence.
#pragma once

#include "matrix.cuh"
#include "patterns.cuh"
#include "work.cuh"

namespace aot {

CUTE_DEVICE int position(Parameters const& p, Sequence const& sequence, int token) {
  return token + (p.bottom_right ? sequence.key_length - sequence.query_length : 0);
}

// The keys that a token sees. A new rule narrows this and `Mask.keys_of` alike.
CUTE_DEVICE Span keys_of(Parameters const& p, Sequence const& sequence, int token) {
  int const own = position(p, sequence, token);
  int const chunks_before = __umulhi(2 * max(own, 0), p.chunk_multiplier) >> p.chunk_shift;
  int const chunk_start = chunks_before * p.chunk;
  // The chunk of a position before the first key holds no key.
  int const chunk_end = p.chunk_multiplier && own < 0 ? 0 : chunk_start + p.chunk;
  Span const keys{max(own - p.window_left, chunk_start),
                  min(max(own + p.window_right + 1, 0), min(chunk_end, sequence.key_length))};
  return kHasPatterns ? within_range(keys, p, sequence, token) : keys;
}

// The keys that any of some rows sees, and those that all see: `keys_of_any` and `keys_of_all`.
struct RowKeys {
  Span any, all;
};

// Ranges follow no order, so a whole warp looks at each token from `first` to `last`.
CUTE_DEVICE RowKeys keys_of_each(Parameters const& p, Sequence const& sequence, int first,
                                 int last) {
  Span any{sequence.key_length, 0}, all{0, sequence.key_length};
  CUTE_NO_UNROLL
  for (int token = first + Thread{}.lane; token <= last; token += 32) {
    Span const keys = keys_of(p, sequence, token);
    if (!keys.empty()) any = {min(any.first, keys.first), max(any.end, keys.end)};
    all = {max(all.first, keys.first), min(all.end, keys.end)};
  }
  return {{__reduce_min_sync(kAllLanes, any.first), __reduce_max_sync(kAllLanes, any.end)},
          {__reduce_max_sync(kAllLanes, all.first), __reduce_min_sync(kAllLanes, all.end)}};
}

CUTE_DEVICE RowKeys keys_of_rows(Parameters const& p, Work const& work, int first_row, int rows) {
  int const first = work.first_token + Work::token_in_tile(p, first_row);
  int const last =
      min(work.first_token + Work::token_in_tile(p, first_row + rows - 1), work.token_end(p) - 1);
  if (first > last) return {};
  if (kHasPatterns && p.key_ranges) return keys_of_each(p, work.sequence, first, last);
  Span const earliest = keys_of(p, work.sequence, first);
  Span const latest = keys_of(p, work.sequence, last);
  return {{earliest.first, latest.end}, {latest.first, earliest.end}};
}

// The numbers of the blocks that hold any of these keys.
template <uint32_t BlockKeys>
CUTE_DEVICE Span blocks_touching(Span keys) {
  if (keys.empty()) return {};
  return {int(keys.first / BlockKeys), int((keys.end + BlockKeys - 1) / BlockKeys)};
}

// The numbers of the blocks that hold only these keys.
template <uint32_t BlockKeys>
CUTE_DEVICE Span blocks_inside(Span keys) {
  return {int((keys.first + BlockKeys - 1) / BlockKeys), int(keys.end / BlockKeys)};
}

// The blocks that one split takes. The splits' numbers of blocks differ by at most one.
CUTE_DEVICE Span blocks_of_split(Span blocks, int split, uint32_t splits) {
  int const count = blocks.end - blocks.first, each = count / splits, spare = count % splits;
  int const first = blocks.first + split * each + min(split, spare);
  return {first, first + each + (split < spare)};
}

// Sets the scores of hidden keys to -inf, whatever they held.
template <int Rows, int Columns>
CUTE_DEVICE void apply_mask(Fragment<Rows, Columns>& scores, Parameters const& p, Work const& work,
                            int first_key) {
  Thread const thread;
  auto const bits_below = [](int count) { return (1u << min(max(count, 0), 8)) - 1; };
  CUTE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    Row const own = work.row(p, thread.warp * 8 * Rows + warp_row(thread, row));
    Span keys = keys_of(p, work.sequence, own.token);
    if (kHasPatterns && p.block_mask) {
      if (!is_block_kept(p, work.sequence.batch, own.head, own.token, first_key)) keys = {};
    }
    CUTE_UNROLL
    for (int run = 0; run < Columns / 8; ++run) {
      int const key = first_key + first_key_of_run(thread, run);
      uint32_t const kept = bits_below(keys.end - key) & ~bits_below(keys.first - key);
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (!(kept & 1u << i)) scores[row][8 * run + i] = minus_infinity();
      }
    }
  }
}

}  // namespace aot
