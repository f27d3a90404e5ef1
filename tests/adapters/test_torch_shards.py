"""DTensors. One process plays each rank of a 2 by 2 mesh in turn, and nothing is communicated."""

from contextlib import contextmanager
from functools import partial
from itertools import count

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing._internal.distributed.fake_pg import FakeStore

import aot_attention.torch as adapter
from aot_attention import Unsupported

from .tensors import close, random

BOTH = [Shard(0), Shard(2)]
WHOLE = [Replicate(), Replicate()]
_MESHES = count()


@contextmanager
def as_rank(rank, device):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
    try:
        if device == "cuda":
            torch.cuda.set_device(0)  # or else the mesh looks for a card for each rank
        # torch's caches would hand back an earlier mesh that equals this one.
        yield init_device_mesh(device, (2, 2), mesh_dim_names=(f"data{next(_MESHES)}", "model"))
    finally:
        torch.distributed.destroy_process_group()


def shard(tensor, mesh, placements):
    return DTensor.from_local(tensor, mesh, WHOLE).redistribute(mesh, placements)


def assert_is_shard_of(actual, whole, placements):
    assert list(actual.placements) == placements and actual.shape == whole.shape
    close(actual.to_local(), shard(whole.detach(), actual.device_mesh, placements).to_local(), 4e-2)


def test_each_rank_computes_its_shard_and_its_part_of_shared_gradients(device):
    q, k, bias = (random(device, *shape) for shape in ((2, 9, 4, 64), (2, 9, 1, 64), (9, 9)))
    used = torch.tensor([9, 4], dtype=torch.int32, device=device)

    def call(q, k, bias):
        inputs = [tensor.detach().requires_grad_() for tensor in (q, k, bias)]
        q, k, bias = inputs
        out, lse = adapter.attention(q, k, k, bias=bias, seqused_k=used, return_lse=True)
        return out, lse, *torch.autograd.grad(out, inputs, out.detach())

    out, lse, grad_q, grad_k, grad_bias = call(q, k, bias)
    parts_k, parts_bias = [], []
    for rank in range(4):
        with as_rank(rank, device) as mesh:
            by_batch = [Shard(0), Replicate()]
            ours = call(shard(q, mesh, BOTH), shard(k, mesh, by_batch), shard(bias, mesh, WHOLE))
            assert_is_shard_of(ours[0], out, BOTH)
            assert_is_shard_of(ours[1], lse, [Shard(0), Shard(1)])
            assert_is_shard_of(ours[2], grad_q, BOTH)
            parts_k.append(ours[3].to_local().float())
            parts_bias.append(ours[4].to_local().float())
    close(torch.cat([sum(parts_k[:2]), sum(parts_k[2:])]), grad_k, 8e-2)
    close(sum(parts_bias), grad_bias, 8e-2)


@pytest.mark.parametrize("placements", [BOTH, [Shard(2), Shard(2)]], ids=["both", "heads_twice"])
@pytest.mark.parametrize("is_tensor", [False, True])
def test_shards_drop_what_the_whole_call_does(device, placements, is_tensor):
    q, k = random(device, 2, 9, 8, 64), random(device, 2, 9, 4, 64)
    seed = torch.tensor([-5, -1], dtype=torch.int32, device=device) if is_tensor else 2**64 - 5
    call = partial(adapter.attention, dropout=0.5, seed=seed)
    with as_rank(3, device) as mesh:
        actual = call(*[shard(tensor, mesh, placements) for tensor in (q, k, k)])
        assert_is_shard_of(actual, call(q, k, k), placements)


@pytest.mark.parametrize("way", ["ours", "compiled", "activated"])
def test_sdpa_leaves_shards_in_place(device, active, way):
    q, placements = random(device, 2, 4, 9, 64), [Shard(0), Shard(1)]
    call = sdpa if way == "activated" else adapter.scaled_dot_product_attention
    if way == "compiled":
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    expected = sdpa(*[q.float()] * 3, is_causal=True)
    with as_rank(2, device) as mesh, active() as activation:
        assert_is_shard_of(
            call(*[shard(q, mesh, placements)] * 3, is_causal=True), expected, placements
        )
        if way == "activated":
            with CommDebugMode() as communication:
                call(*[shard(q, mesh, placements)] * 3)
            assert activation.served == 2 and not communication.get_total_counts()


def test_a_sharded_sequence_is_gathered(device):
    """Its halves are equal, since this process group's gather repeats the rank's own shard."""
    q = random(device, 2, 4, 2, 64).repeat(1, 2, 1, 1)
    with as_rank(1, device) as mesh:
        sharded = shard(q, mesh, [Shard(1), Shard(2)])
        actual = adapter.attention(sharded, sharded, sharded, causal=True)
        assert_is_shard_of(actual, adapter.attention(q, q, q, causal=True), [Replicate(), Shard(2)])
        with pytest.raises(Unsupported, match="makes its own out"):
            adapter.attention(sharded, q, q, out=q)
        with pytest.raises(Unsupported, match="merge_states takes no DTensor"):
            adapter.merge_states(sharded, sharded)
