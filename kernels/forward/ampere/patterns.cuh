// Masks that are read from arrays: the twin of common/patterns.py. A block of keys lies within one
// column of block_mask.
#pragma once

#include "work.cuh"

namespace aot {

// Narrows a token's keys to its range, if there are key_ranges.
CUTE_DEVICE Span within_range(Span keys, Parameters const& p, Sequence const& sequence, int token) {
  if (!p.key_ranges) return keys;
  int64_t const index = sequence.batch * p.key_ranges_batch_stride +
                        (sequence.query_start + token) * p.key_ranges_row_stride;
  int const first = read<int>(p.key_ranges, index);
  int const end = read<int>(p.key_ranges, index + p.key_ranges_side_stride);
  return {max(keys.first, min(first, sequence.key_length)), min(keys.end, max(end, 0))};
}

// Whether block_mask, which must be given, keeps a token's key.
CUTE_DEVICE bool is_block_kept(Parameters const& p, int batch, int head, int token, int key) {
  int const shift = 5 + (p.mask_block >> 6);
  int64_t const index = batch * p.block_mask_batch_stride + head * p.block_mask_head_stride +
                        (token >> shift) * p.block_mask_row_stride +
                        (key >> shift) * p.block_mask_key_stride;
  return read<unsigned char>(p.block_mask, index);
}

// Whether block_mask keeps a key for any row of the tile.
CUTE_DEVICE bool is_kept_in_tile(Parameters const& p, Work const& work, int key) {
  int const heads = p.block_mask_head_stride ? work.heads : 1;
  bool is_kept = false;
  CUTE_NO_UNROLL
  for (int token = work.first_token & -p.mask_block; token < work.token_end(p);
       token += p.mask_block) {
    CUTE_NO_UNROLL
    for (int head = work.first_head; head < work.first_head + heads; ++head) {
      is_kept |= is_block_kept(p, work.sequence.batch, head, token, key);
    }
  }
  return is_kept;
}

// Whether block_mask keeps a key for any of a warp's rows, and for all of them.
struct Kept {
  bool by_any, by_all;
};

template <int WarpRows>
CUTE_DEVICE Kept kept_in_warp(Parameters const& p, Work const& work, int key) {
  if (!p.block_mask) return {true, true};
  Thread const thread;
  Row const row = work.row(p, thread.warp * WarpRows + thread.lane % WarpRows);
  bool const is_kept = is_block_kept(p, work.sequence.batch, row.head, row.token, key);
  uint32_t const lanes = __ballot_sync(kAllLanes, is_kept);
  return {lanes != 0, lanes == kAllLanes};
}

}  // namespace aot
