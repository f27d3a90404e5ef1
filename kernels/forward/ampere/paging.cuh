// Where a sequence's keys and values lie, paged or not.
#pragma once

#include "tile.cuh"
#include "work.cuh"

namespace aot {

// One of k and v. Strides count elements, which have p.kv_bytes bytes.
struct KeyArray {
  char const* data;
  int64_t batch_stride, row_stride, head_stride;
  int width;

  CUTE_DEVICE int64_t index(int batch, int row, int head) const {
    return batch * batch_stride + row * row_stride + head * head_stride;
  }
};

CUTE_DEVICE KeyArray key_array(Parameters const& p) {
  return {p.k, p.k_batch_stride, p.k_row_stride, p.k_head_stride, p.key_width};
}

CUTE_DEVICE KeyArray value_array(Parameters const& p) {
  return {p.v, p.v_batch_stride, p.v_row_stride, p.v_head_stride, p.value_width};
}

CUTE_DEVICE char const* key_address(Parameters const& p, KeyArray const& array, Work const& work,
                                    int key) {
  int batch = work.sequence.key_batch;
  uint32_t row = work.sequence.key_start + key;
  if (p.page_table) {
    uint32_t const page = __umulhi(2 * row, p.page_multiplier) >> p.page_shift;
    int64_t const entry = batch * p.page_table_batch_stride + page * p.page_table_page_stride;
    batch = min(max(read<int>(p.page_table, entry), 0), p.pages - 1);
    row -= page * p.page_size;
  }
  return array.data + array.index(batch, row, work.kv_head) * p.kv_bytes;
}

// Starts the copies of a sequence's blocks from k or v.
template <class KeyTile>
struct KeyLoader {
  KeyArray array;
  char const* own;  // this thread's first vector of the sequence, if the keys are dense

  CUTE_DEVICE KeyLoader(KeyArray array, Work const& work, Thread thread) : array(array) {
    int const row = work.sequence.key_start + KeyTile::own_row(thread);
    int64_t const index = array.index(work.sequence.key_batch, row, work.kv_head);
    own = array.data + 2 * (index + KeyTile::own_column(thread));
  }

  // Loads a block of wanted keys that are 16-bit, unpaged and as wide as the target.
  CUTE_DEVICE void start_dense(KeyTile target, Thread thread, uint32_t block) const {
    int64_t const row_bytes = 2 * array.row_stride;
    target.load(thread, own + KeyTile::kRows * row_bytes * block, row_bytes);
  }

  // Loads any block. Keys that are not wanted may hold NaN, so they become zeros, and their entries
  // in the page table are not read.
  CUTE_DEVICE void start(KeyTile target, Parameters const& p, Work const& work, Span wanted,
                         int block) const {
    Thread const thread;
    int const key = block * KeyTile::kRows + KeyTile::addressed_row(thread);
    char const* row = wanted.holds(key) ? key_address(p, array, work, key) : nullptr;
    if (p.kv_bytes == 2) {
      target.template gather<2>(thread, row, array.width);
    } else {
      target.template gather<1>(thread, row, array.width);
    }
  }
};

}  // namespace aot
