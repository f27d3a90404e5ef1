"""The planners' fitted constants: one record for each architecture.

They choose among plans that are all correct, so a poor value costs only time. What a kernel needs
to be correct is among its declared facts instead. A comment gives the measurement behind a value
where there is one; the others are estimates.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Heuristics:
    """The defaults are for an H100 SXM."""

    # The forward pass.
    # The share of L2 that keys and values may fill, in the persistent kernel's order of tiles.
    forward_l2_share: float = 0.5
    # The same for a section of the kernel that has one block for each tile.
    section_l2_share: float = 0.65
    # A longer tail is better balanced, but has all its heads live at once. If they overflow L2,
    # that was measured to lose up to this much of a round.
    uncached_tail_cost: float = 0.25
    # A score's softmax takes as long as this many columns of the head dims: with it, kernels of 32,
    # 64 and 80 columns keep their measured proportions.
    softmax_columns: int = 256
    # The cost of a row in a tile of 64 over that in a larger one. With 2k keys it was 1.17 at head
    # dim 128 and 1.19 at 256, and 1.0 at 64, where three thread blocks share a multiprocessor.
    small_tile_cost: float = 1.2
    narrow_small_tile_cost: float = 1.1
    # The same for a wider kernel with 128 rows, over one with 192.
    wider_kernel_cost: float = 1.15

    # TMA loads pages that give boxes of at least this many rows. Smaller ones are gathered. At head
    # dim 128 on an H200, TMA is 4% faster than gathering at 16, and 20% slower at 8.
    least_box_rows: int = 16
    least_fp8_box_rows: int = 8

    # Split-KV in the forward kernels. Costs are in steps: one block of keys for one tile.
    item_cost: float = 1.3  # At head dim 128, a tile takes 1.6 µs besides its steps of 1.2 µs.
    partial_row_cost: float = 0.012
    combine_cost: float = 1.5
    # The fewest keys in a split, when the whole batch decides.
    least_split_keys: int = 256
    # The same when a sequence's own lengths decide, and the batch may already fill the GPU: in all,
    # and for each row of a tile. A row's partial result then adds at most 6% to the bytes moved.
    least_own_split_keys: int = 1024
    least_own_split_keys_per_row: int = 32
    # The partial results have room for this many waves of full tiles.
    partial_waves: int = 3
    # Splits may add this many waves of tiles.
    added_waves: int = 6

    # The Hopper kernel cuts a batch into equal shares, with no table, if its prompts make at most
    # this many waves of tiles, and whole partitions fill this much of the GPU.
    shares_most_waves: float = 1.0
    shares_full_wave: float = 0.85
    # Each thread block measures all requests, so beyond a few there must be enough partitions. With
    # about 200 decodes, shares were 8% faster than the table for 66, and 2% slower for 16.
    shares_few_requests: int = 128
    shares_requests_each: int = 4
    shares_most_requests: int = 256
    shares_split_cost: int = 1
    shares_least_keys: int = 128  # With 256, the smallest mixed batches took up to 12% longer.
    # The tiles of a request whose cache fills more of L2 than this are cut at the same keys.
    shares_l2_share: float = 0.4

    # Attention against a cache.
    # The decode kernel takes a query of this many tokens, or of this many rows for each KV head.
    decode_tokens: int = 8
    decode_rows: int = 64
    # The same for each of several packed requests. With more rows, it no longer waits for memory.
    packed_decode_rows: int = 32
    # Beyond this many rows, Hopper's forward kernel is preferred. On an H200, 16 requests of 4k
    # keys took the same time with 32 rows, 0.76 times as long with 40 or 64, and 0.48 with 96.
    decode_faster_rows: int = 32
    # Two kernels cost about 6 µs more than one, which a batch of this many is likely to repay.
    least_parted_requests: int = 8
    # What a call prefetches of a cache as it starts. 16 MiB cost small ones 7% on an H200.
    warm_bytes: int = 8 << 20
    # Whether the forward kernel multiplies a tile faster than it loads a 16-bit cache.
    forward_hides_padding: bool = True

    # Split-KV in the decode and MLA kernels.
    # The keys that a block could have loaded while it stores one split and starts the next.
    split_cost_keys: int = 128
    # With num_splits, a request has at most one split for each so many keys. On an H200, splits of
    # 256 keys cost a large decode batch 12%, and splits of 32 made it six times as long.
    least_fixed_split_keys: int = 512
    decode_least_share: int = 4  # Blocks of keys in a partition: one for each consumer warp.
    # Or these keys, if they fit its pipeline. With half, a request of 2k took 12% longer.
    decode_share_keys: int = 256
    # The share of its last wave that a grid must fill: 96 of 132 multiprocessors were only about
    # 8% slower than all.
    decode_full_wave: float = 0.7
    decode_most_waves: int = 4
    # The fewest keys in an MLA partition that are worth a combine: in all, and for each query row.
    mla_least_keys: int = 64
    mla_least_keys_per_row: int = 4
    # With several blocks on a multiprocessor. One request of 32k was 16% faster than with 64.
    mla_least_thin_keys: int = 128
    # The fewest query rows in a TMA box. Fewer need many loads, and more load many zeros.
    mla_least_box_rows: int = 4
    # MLA's pages are gathered if they give TMA boxes of fewer keys than this.
    mla_least_key_run: int = 8
    mla_most_thin_rows: int = 16  # of a request, for the kernel that widens FP8 in registers
    # What a split of MLA costs, as keys: in all, and for each query row of its tile. With 64 rows,
    # a ragged batch was 5% faster with 384 than with 128: stores queue behind the loads.
    mla_split_keys: int = 128
    mla_split_keys_per_row: int = 4
    # What it costs an MLA call to have any cuts, likewise. With 128 requests of 4,096 keys they
    # added 10 µs at 16 heads, and 20 µs at 128.
    mla_cut_keys: int = 192
    mla_cut_keys_per_row: int = 7
    # With this many tokens for each partition, sparse MLA never cuts one.
    mla_sparse_rounds: int = 12
    # On each multiprocessor. With half, drafts at head dim 256 took two turns and 2 µs longer.
    combine_threads: int = 1024
    # To skip empty states, a merge must first wait for their LSEs. That pays only above this size,
    # and with more states than one lane takes: with four, the wait cost a seventh of the bandwidth.
    merge_skip_bytes: int = 2 << 20

    # The backward pass.
    backward_l2_share: float = 0.5  # For Q, dO and dq_accum.
    # With fewer waves of tiles, the longest tile of a causal mask outlasts all the others.
    backward_least_waves: int = 2
    backward_full_waves: float = 0.95  # The share of those waves that is enough to split no more.
    # What each tile of a split group costs besides its steps, in query rows. With 192 tiles of 3
    # heads, splitting cost 38% at 1024 causal tokens and 17% at 2048, and gained 11% at 8192.
    backward_split_rows: int = 700
    # With 32 tiles of 4096 queries each, writing grad_q in the main kernel cost 16%.
    most_finished_rows: int = 512
    # The last section holds at most this many times the sets that stay in L2. At head dim 256 and
    # 4096 causal tokens, where 3 stay, 9 sets cost 6% more than 4, and 14 cost 27% more.
    last_section_overflow: float = 1.5
    least_last_sets: int = 6  # With 4 heads to a set and 8192 tokens, 4 cost about 2% more.
    # A set's first tile stores the dQ that its others wait for, so it should start before them.
    # Sections of this share of the sets that stay in L2 gained 4 to 11% at up to 1024 tokens.
    leading_section_share: float = 0.35
    # In deterministic order, a head set's tiles should start far enough apart that each finds the
    # dq_accum of the one before it complete, and yet in L2. Sections of 2 sets cost 49% more than
    # 16 at head dim 64, and 16 cost 44% more than 4 at 16k tokens.
    least_ordered_sets: int = 4
    most_ordered_sets: int = 16
    # Tiles of several heads end rarely, so those that follow start too far apart to share L2 unless
    # they come from one set. Runs of 8 tiles gained 23% with 4 heads, and lost 1% with one.
    longest_tile_run: int = 8
    # Each split of the selected backward pass costs a float32 copy of the gradients of k and v.
    selected_most_splits: int = 8
    # With fewer results than this, a reduction gives each a warp, to have enough threads.
    reduce_enough_threads: int = 2**15

    # Compressed attention goes to the dense kernel from this many query rows in each launch, which
    # is a tile for each multiprocessor.
    compressed_dense_rows: int = 2**14


HEURISTICS = {
    "sm_90": Heuristics(),
    # Nothing has been fitted on an Ampere card yet.
    "sm_80": Heuristics(forward_hides_padding=False),
}
