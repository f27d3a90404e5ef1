// Finds the blocks that key_ranges and block_mask leave a tile, from the last back.
#pragma once

#include "mask.cuh"

namespace aot {

constexpr int kNoBlock = -1;

// Every warp makes the same search, 32 blocks at a time, so it needs no barrier.
template <uint32_t BlockKeys>
struct BlockSearch {
  int start;             // the number of the block that bit 0 stands for
  uint32_t visible = 0;  // and not yet taken

  // Returns the next block down to `first`, or kNoBlock.
  CUTE_DEVICE int next(Parameters const& p, Work const& work, int first) {
    while (!visible && start > first) {
      start -= 32;
      visible = survey(p, work, first);
    }
    if (!visible) return kNoBlock;
    int const bit = 31 - __clz(visible);
    visible ^= 1u << bit;
    return start + bit;
  }

 private:
  CUTE_DEVICE uint32_t survey(Parameters const& p, Work const& work, int first) const {
    auto const bits_below = [](int count) { return count > 31 ? ~0u : (1u << max(count, 0)) - 1; };
    int const lane = Thread{}.lane;
    uint32_t touched = 0;
    CUTE_NO_UNROLL
    for (int token = work.first_token + lane; token < work.token_end(p); token += 32) {
      Span const blocks = blocks_touching<BlockKeys>(keys_of(p, work.sequence, token));
      touched |= bits_below(blocks.end - start) & ~bits_below(max(blocks.first, first) - start);
    }
    bool is_visible = __reduce_or_sync(kAllLanes, touched) >> lane & 1;
    if (is_visible && p.block_mask) {
      is_visible = is_kept_in_tile(p, work, (start + lane) * BlockKeys);
    }
    return __ballot_sync(kAllLanes, is_visible);
  }
};

}  // namespace aot
