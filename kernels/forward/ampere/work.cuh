// Which tile a thread block computes, and what its rows are. See TILING in common/parameters.py.
#pragma once

#include "sequences.cuh"
#include "variant.h"

namespace aot {

// Tokens count from the start of their sequence.
struct Row {
  int token, head;  // clamped to those that the tile has queries for
  int place;        // its row in q, out and lse
  bool is_written, has_query;
};

struct Work {
  Sequence sequence;
  int first_token, kv_head, first_head, heads, split;
  Splits splits;

  static CUTE_DEVICE int token_in_tile(Parameters const& p, int row) {
    return row * p.tile_heads_inverse >> 16;
  }

  // One past the last token that has a query.
  CUTE_DEVICE int token_end(Parameters const& p) const {
    return min(first_token + p.tile_tokens, sequence.query_length);
  }

  CUTE_DEVICE Row row(Parameters const& p, int index) const {
    int const step = token_in_tile(p, index), member = index - step * p.tile_heads;
    int const token = first_token + step;
    bool const is_written = step < p.tile_tokens && member < heads && token < sequence.query_rows;
    return {min(token, token_end(p) - 1), first_head + min(member, heads - 1),
            sequence.query_start + token, is_written, is_written && token < sequence.query_length};
  }
};

struct Place {
  uint32_t stream, tile;
};

// A stream is the `tiles` tiles of one head set of one sequence. Streams are taken in sections
// whose keys fit in L2 together. A section starts with the last tile of each of its streams: under
// a causal mask, those take longest. Sections are counted from the end, so that a full one, which
// evens out best, finishes the grid.
CUTE_DEVICE Place place_in_sections(uint32_t index, uint32_t streams, uint32_t tiles,
                                    uint32_t section_streams) {
  section_streams = min(section_streams, streams);
  uint32_t const from_end = streams * tiles - 1 - index;
  uint32_t const later = from_end / (section_streams * tiles) * section_streams;
  uint32_t const rest = from_end - later * tiles, width = min(section_streams, streams - later);
  return {streams - 1 - later - rest % width, rest / width};
}

// Returns false for a surplus thread block: the grid for ragged sequences is only an upper bound.
CUTE_DEVICE bool find_work(Work& work, Parameters const& p, Thread thread) {
  uint32_t const head_sets = p.head_sets;
  uint32_t index = blockIdx.x, streams = head_sets;
  work.splits = {1, 0};
  if (p.sequence_table) {
    SequenceTable const table{reinterpret_cast<int const*>(p.sequence_table), p.records};
    int const tile = index / head_sets;
    if (tile >= table.tiles()) return false;
    Record const record = table.find(tile, thread.lane);
    work.sequence = record.sequence;
    index -= record.first_tile * head_sets;
    if (p.split_table) {
      SequenceTable const splits{reinterpret_cast<int const*>(p.split_table), p.records};
      work.splits = splits.splits(record.index);
    }
  } else {
    work.sequence = {0, 0, p.query_rows, p.query_rows, 0, 0, p.key_rows};
    streams *= p.records;
  }
  bool const is_ordered = kHasPatterns && p.work_order;  // see common/work_order.py
  if (is_ordered && index >= p.first_ordered) {
    index = read<int>(p.work_order, 1 + index - p.first_ordered);
  }
  uint32_t const tiles = uint32_t(work.sequence.query_rows + p.tile_tokens - 1) / p.tile_tokens;
  Place const place =
      is_ordered ? Place{index / tiles, tiles - 1 - index % tiles}
                 : place_in_sections(index, streams, tiles * work.splits.count, p.section_streams);
  uint32_t const batch = place.stream / head_sets, set = place.stream % head_sets;
  work.sequence.batch += batch;
  work.sequence.key_batch += batch;
  work.first_token = place.tile % tiles * p.tile_tokens;
  work.split = place.tile / tiles;
  uint32_t const member = set % p.group_sets * p.tile_heads;
  work.kv_head = set / p.group_sets;
  work.first_head = work.kv_head * p.group + member;
  work.heads = min(p.tile_heads, p.group - int(member));
  return true;
}

}  // namespace aot
