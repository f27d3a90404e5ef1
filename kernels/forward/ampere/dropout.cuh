// Which weights dropout zeroes: the twin of common/dropout.py, which defines it.
#pragma once

#include "matrix.cuh"
#include "work.cuh"

namespace aot {

constexpr uint32_t kQueryFactor = 0x915F77F5, kQueryStep = 0x85EBCA6B;
constexpr uint32_t kKeyFactor = 0x2C9277B5, kKeyStep = 0xC2B2AE35;

// The factor to the power of `index % 64`.
CUTE_HOST_DEVICE constexpr uint32_t power(uint32_t factor, int index) {
  uint32_t result = 1;
  for (int bit = 1; bit < 64; bit *= 2, factor *= factor) result *= index & bit ? factor : 1;
  return result;
}

CUTE_DEVICE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7FEB352D;
  x = (x ^ x >> 15) * 0x846CA68B;
  return x ^ x >> 16;
}

// What a row keeps for the whole tile.
struct alignas(8) DropoutRow {
  uint32_t patches, factor;
};

CUTE_DEVICE DropoutRow dropout_row(Parameters const& p, Work const& work, int index) {
  Row const row = work.row(p, index);
  uint64_t seed = p.seed;
  if (p.seed_words) {
    uint64_t const high = read<uint32_t>(p.seed_words, p.seed_words_word_stride);
    seed = high << 32 | read<uint32_t>(p.seed_words, 0);
  }
  seed += work.sequence.batch * 0x9E3779B97F4A7C15 + row.head * 0xD1B54A32D192ED03;
  uint32_t const stream = mix(mix(uint32_t(seed) + 0x9E3779B9) ^ uint32_t(seed >> 32));
  return {stream ^ (row.token >> 6) * kQueryStep, power(kQueryFactor, row.token)};
}

// A lane's rows in one block of keys, which lies within one patch.
template <int Rows>
struct Dropout {
  uint32_t firsts[Rows];  // the words of the lane's first key

  CUTE_DEVICE Dropout(DropoutRow const* tile_rows, int first_key) {
    Thread const thread;
    uint32_t const own = power(kKeyFactor, (first_key & 32) | (first_key_of_run(thread, 0) & 24));
    CUTE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      DropoutRow const held = tile_rows[thread.warp * 8 * Rows + warp_row(thread, row)];
      firsts[row] = (mix(held.patches ^ (first_key >> 6) * kKeyStep) | 1) * held.factor * own;
    }
  }

  // Zeroes what is dropped of the 16 keys from 16 * step on.
  template <int Keys>
  CUTE_DEVICE void drop(Fragment<Rows, Keys>& weights, Parameters const& p, int step) const {
    CUTE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      CUTE_UNROLL
      for (int key = 4 * step; key < 4 * step + 4; ++key) {
        uint32_t const word = firsts[row] * power(kKeyFactor, key / 8 * 32 + key % 8);
        if (word < uint32_t(p.drop_threshold) << 8) weights[row][key] = 0;
      }
    }
  }
};

}  // namespace aot
