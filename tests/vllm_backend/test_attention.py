"""vLLM's own layers, on the backend, give the reference's attention over whole sequences."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, CrossAttention, EncoderOnlyAttention
from vllm.v1.attention.ops import dcp

from adapters.tensors import close, random, to_numpy
from aot_attention import Unsupported, _vllm, reference

from .runner import REQUESTS

HEADS, KV_HEADS, SCALE = 4, 2, 0.25  # scores spread over a few units, so that a wrong key shows
# Prompts in chunks, then those mixed with decodes and with drafts, then decodes alone.
STEPS = [{0: 70, 1: 5}, {1: 1, 0: 33, 2: 20}, {0: 4, 1: 4, 2: 4}, {0: 1, 1: 1, 2: 1}]
hopper = pytest.mark.parametrize("arch", ["sm_90"], indirect=True)


def layer(kind=Attention, dim=64, heads=HEADS, kv_heads=KV_HEADS, **options):
    return partial(kind, heads, dim, SCALE, num_kv_heads=kv_heads, **options)


def sequences(device, dim=64, value_dim=None, kv_heads=KV_HEADS):
    shapes = (HEADS, dim), (kv_heads, dim), (kv_heads, value_dim or dim)
    return [random(device, REQUESTS, 110, *shape) for shape in shapes]


def check(outputs, q, k, v, keys=None, **options):
    for i, out in enumerate(outputs):
        seen = keys[i] if keys else len(out)
        operands = q[i, None, : len(out)], k[i, None, :seen], v[i, None, :seen]
        expected = reference.attention(*map(to_numpy, operands), scale=SCALE, **options)
        close(out.cpu(), torch.tensor(expected[0]).flatten(1))


def test_mixed_batches(runner, device):
    inputs = sequences(device)
    check(runner(layer()).serve(STEPS, *inputs), *inputs, causal=True)


@hopper
@pytest.mark.parametrize("layout", ["LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_every_layout_of_the_cache(runner, device, layout):
    inputs = sequences(device)
    check(runner(layer(), layout).serve([{0: 20}, {0: 1}], *inputs), *inputs, causal=True)


@hopper
@pytest.mark.parametrize(("dim", "value_dim"), [(80, 80), (192, 128), (512, 512)])
def test_head_sizes(runner, device, dim, value_dim):
    inputs = sequences(device, dim, value_dim)
    outputs = runner(layer(dim=dim, head_size_v=value_dim)).serve([{0: 20}, {0: 1, 1: 3}], *inputs)
    check(outputs, *inputs, causal=True)


@hopper
def test_a_window_with_sinks_that_load_after_the_layer_is_built(runner, device):
    inputs = sequences(device)
    sinks = torch.nn.Parameter(torch.full((HEADS,), -torch.inf, device=device), requires_grad=False)
    engine = runner(layer(per_layer_sliding_window=9, sinks=sinks))
    sinks.copy_(torch.tensor([4.0, 0.0, 2.5, -3.0]))
    check(engine.serve(STEPS, *inputs), *inputs, causal=True, window=(8, 0), sinks=to_numpy(sinks))


@hopper
def test_softcap_and_alibi(runner, device):
    inputs, slopes = sequences(device), [0.5, 0.25, 0.1, 0.02]
    outputs = runner(layer(logits_soft_cap=2.0, alibi_slopes=slopes)).serve(STEPS, *inputs)
    check(outputs, *inputs, causal=True, softcap=2.0, alibi_slopes=np.float32(slopes))


@hopper
@pytest.mark.parametrize("scales", [0.25, [0.5, 0.03125]], ids=["one", "per_head"])
def test_an_fp8_cache(runner, device, scales):
    q, k, v = sequences(device)
    engine = runner(layer(), kv_cache_dtype="fp8")
    scales = torch.tensor(scales, dtype=torch.float32, device=device)
    engine.layer._k_scale, engine.layer._v_scale = scales, 2 * scales
    stored = [
        (x / scale[..., None]).to(torch.float8_e4m3fn).float() * scale[..., None]
        for x, scale in ((k, scales), (v, 2 * scales))
    ]
    check(engine.serve(STEPS, q, k, v), q, *stored, causal=True)


@hopper
def test_a_request_reads_a_prefix_that_another_wrote(runner, device):
    inputs, engine = sequences(device), runner(layer())
    for x in inputs:
        x[1, :32] = x[0, :32]
    (first,) = engine.serve([{0: 40}], *inputs)
    engine.table[1, :2], engine.lengths[1] = engine.table[0, :2], 32
    (rest,) = engine.serve([{1: 9}], *inputs)
    check([first, torch.cat([first[:32], rest])], *inputs, causal=True)


@hopper
def test_drafts_that_see_one_another(runner, device):
    inputs, engine = sequences(device), runner(layer(per_layer_sliding_window=4))
    rows = [x[0, :12] for x in inputs]
    out = engine.run(engine.metadata({0: 12}, 0, causal=False), *rows)
    check([out], *inputs, window=(3, 3))
    with pytest.raises(Unsupported, match="cannot mix causal and non-causal"):
        engine.run(engine.metadata({0: 12}, 0, causal=torch.tensor([True])), *rows)


@hopper
@pytest.mark.parametrize("window", [None, 6])
def test_an_encoder(runner, device, window):
    inputs = sequences(device)
    engine = runner(layer(EncoderOnlyAttention, per_layer_sliding_window=window))
    check(engine.serve([{0: 30, 1: 7}], *inputs), *inputs, window=(window and window - 1,) * 2)


@hopper
def test_cross_attention_writes_the_encoders_keys_once(runner, device):
    (q, k, v), engine, keys = sequences(device), runner(layer(CrossAttention)), [37, 18]
    encoder = {
        "encoder_seq_lens": torch.tensor(keys, dtype=torch.int32, device=device),
        "encoder_seq_lens_cpu": np.int32(keys),
    }
    new = [torch.cat([x[0, :37], x[1, :18]]) for x in (k, v)]
    first = engine.run(engine.metadata({0: 3, 1: 3}, 0, **encoder), q[:2, :3].flatten(0, 1), *new)
    then = engine.run(engine.metadata({0: 1, 1: 1}, 0, **encoder), q[:2, 3], None, None)
    check(torch.cat([first.view(2, 3, -1), then[:, None]], 1), q, k, v, keys)


def test_batch_invariant_mode_gives_a_token_the_same_bits(
    runner, device, eager_splits, monkeypatch
):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    inputs = [x.repeat(1, 3, 1, 1) for x in sequences(device)]
    crowded = runner(layer()).serve([{0: 290, 1: 5}, {1: 1, 0: 9}, {0: 1}], *inputs)[0]
    (alone,) = runner(layer()).serve([{0: 300}], *inputs, spare_tokens=0)
    assert torch.equal(crowded, alone)


@hopper
def test_a_step_is_one_write_and_one_call(runner, device, monkeypatch):
    calls = []
    for name in ("store_kv", "attention_varlen", "attention_with_kvcache"):
        monkeypatch.setattr(_vllm.attention, name, lambda *_, name=name, **__: calls.append(name))
    runner(layer()).serve(STEPS, *sequences(device))
    assert calls == ["store_kv", "attention_varlen"] * 3 + ["store_kv", "attention_with_kvcache"]


@hopper
def test_the_run_that_measures_memory_gives_zeros(runner, device):
    engine = runner(layer())
    with set_forward_context(None, engine.config):
        assert not engine.layer(*(x[0] for x in sequences(device))).any()


@hopper
@pytest.mark.gpu
def test_a_graph_replays_another_mix_of_lengths(runner, device):
    inputs, engine, outputs = sequences(device), runner(layer()), [[], []]
    names = "query_start_loc", "seq_lens", "block_table_tensor", "slot_mapping"
    common, rows = engine.metadata({2: 1, 3: 1}, 78), [x[0, :80].clone() for x in inputs]
    engine.run(common, *rows)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = engine.run(common, *rows)
    for counts in ({0: 70, 1: 5}, {1: 1, 0: 33}, {0: 1, 1: 1}):
        spare = 80 - sum(counts.values())
        for buffer, x in zip(rows, inputs, strict=True):
            buffer.copy_(engine.take(x, counts, spare))
        step = engine.metadata(counts, spare)
        for name in names:
            getattr(common, name).copy_(getattr(step, name))
        graph.replay()
        for request, part in zip(counts, out.split([*counts.values(), spare]), strict=False):
            outputs[request].append(part.clone())
    check(map(torch.cat, outputs), *inputs, causal=True)


@hopper
def test_two_ranks_that_each_hold_every_other_key(runner, device, monkeypatch):
    """Decode context parallelism. Rank 0 runs again, once it has the other's part."""
    q, k, v = sequences(device, kv_heads=1)
    sinks = torch.tensor([4.0, 0.0, 2.5, -3.0], device=device)
    group, parts, outputs = SimpleNamespace(world_size=2), {}, [[], [], []]

    def combine(out, lse, group, return_lse):
        parts[group.rank_in_group] = out.float(), lse
        outs, lses = map(torch.stack, zip(*parts.values(), strict=True))
        merged = (outs * lses.softmax(0).nan_to_num()[..., None]).sum(0).to(out.dtype)
        return [x.chunk(2, 1)[group.rank_in_group] for x in (merged, lses.logsumexp(0))]

    monkeypatch.setattr(dcp, "cp_lse_ag_out_rs", combine)
    monkeypatch.setattr(_vllm.attention, "get_dcp_group", lambda: group)
    ranks = []
    for rank, own_sinks in enumerate(sinks.chunk(2)):
        monkeypatch.setattr(
            "vllm.distributed.parallel_state.get_dcp_world_size_and_rank", lambda _, r=rank: (2, r)
        )
        engine = runner(layer(heads=2, kv_heads=1, sinks=own_sinks))
        engine.slots = lambda request, at, rank=rank, slots=engine.slots: slots(
            request, at // 2
        ).where(at % 2 == rank, -1)
        ranks.append(engine)
    for counts in STEPS[:2] + STEPS[3:]:
        queries, *new = (ranks[0].take(x, counts, 0) for x in (q, k, v))
        group.all_gather = lambda x, dim, queries=queries: queries
        steps, results = [engine.metadata(counts, 0) for engine in ranks], {}
        parts.clear()
        for group.rank_in_group in (0, 1, 0):
            rank = group.rank_in_group
            results[rank] = ranks[rank].run(steps[rank], queries.chunk(2, 1)[rank], *new)
        out = torch.cat([results[0], results[1]], 1)
        for request, part in zip(counts, out.split(list(counts.values())), strict=True):
            outputs[request].append(part)
    check(map(torch.cat, outputs), q, k, v, causal=True, sinks=to_numpy(sinks))
    with set_current_vllm_config(ranks[0].config), pytest.raises(Unsupported, match="no windows"):
        layer(per_layer_sliding_window=8)(prefix="windowed")
