// Where a sequence's keys and values lie, paged or not.
#pragma once

#include "tile.cuh"
#include "work.cuh"

namespace aot {

// k or v. Strides count items, which have p.kv_bytes bytes.
struct KeyArray {
  char const* data;
  int64_t batch_stride, row_stride, head_stride;
  int width;

  CUTE_DEVICE int64_t index(int batch, int row, int head) const {
    return batch * batch_stride + row * row_stride + head * head_stride;
  }
};

CUTE_DEVICE char const* key_address(Parameters const& p, KeyArray const& array, Work const& work,
                                    int key) {
  int batch = work.sequence.key_batch;
  uint32_t row = work.sequence.key_start + key;
  if (p.page_table) {
    int64_t const entry = work.sequence.batch * p.page_table_batch_stride +
                          row / p.page_size * p.page_table_page_stride;
    batch = min(max(read<int>(p.page_table, entry), 0), p.pages - 1);
    row %= p.page_size;
  }
  return array.data + array.index(batch, row, work.kv_head) * p.kv_bytes;
}

// Fills a tile from k or v, one tile of keys after another.
template <class Format, class KeyTile>
struct KeyLoader {
  KeyArray array;
  KeyTile tile;
  char const* own;  // this thread's first vector of the sequence, if the keys are dense

  CUTE_DEVICE KeyLoader(KeyArray array, KeyTile tile, Work const& work, Thread thread)
      : array(array), tile(tile) {
    int const row = work.sequence.key_start + KeyTile::own_row(thread);
    int64_t const index = array.index(work.sequence.key_batch, row, work.kv_head);
    own = array.data + 2 * (index + KeyTile::own_column(thread));
  }

  // For a tile of wanted keys that are 16-bit, unpaged and as wide as the tile.
  CUTE_DEVICE void start_dense(Thread thread, int first_key) const {
    tile.load(thread, own + 2 * array.row_stride * first_key, 2 * array.row_stride);
  }

  // For any tile. Keys that are not wanted may hold NaN, so they become zeros, and their entries
  // in the page table are not read.
  CUTE_DEVICE void start(Parameters const& p, Work const& work, Span wanted, int first_key) const {
    Thread const thread;
    int const key = first_key + KeyTile::addressed_row(thread);
    char const* row = wanted.holds(key) ? key_address(p, array, work, key) : nullptr;
    if (p.kv_bytes == 2) {
      tile.template gather<2>(thread, row, array.width);
    } else {
      tile.template gather<1>(thread, row, array.width);
    }
  }

  // Once every thread is past this, the tile is whole and every earlier read of shared memory done.
  CUTE_DEVICE void finish(Parameters const& p) const {
    await_copies();
    if (p.kv_bytes == 1) tile.template widen<Format>(Thread{});
    __syncthreads();
  }
};

}  // namespace aot
