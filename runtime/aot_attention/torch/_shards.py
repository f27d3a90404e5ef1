"""Attention over DTensors: each rank runs the kernels on its own shard of the batch and heads."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._api.axes import BATCH, HEADS, KV_HEADS, Axes, axes_of, is_broadcast
from .._errors import InvalidArgument, Unsupported
from .._planning.core.dropout import seed_offset
from ._operator import Operator
from ._seeds import add_to_seed

_SHARDED = ("attention", "attention_varlen", "attention_with_kvcache")


def is_dtensor(value: Any) -> bool:
    """Its module is slow to import, and there can be no such tensor until someone has."""
    if "torch.distributed.tensor" not in sys.modules:
        return False
    return isinstance(value, getattr(torch.distributed.tensor, "DTensor", ()))  # since torch 2.5


def call_on_shards(
    operator: Operator, function: Callable[..., Any], arguments: Mapping[str, Any]
) -> Any:
    """q's placements decide. Any other tensor follows them, and an ordinary one is a replica."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if operator.name not in _SHARDED:
        raise Unsupported(f"{operator.name} takes no DTensor: pass each one's to_local()")
    for name in (*operator.destinations, "workspace"):
        if arguments[name] is not None:
            raise Unsupported(f"a call on DTensors makes its own {name}: leave it out")
    q, mesh = arguments["q"], arguments["q"].device_mesh
    tensors = {n: value for n, value in arguments.items() if isinstance(value, torch.Tensor)}
    axes = _divisible_axes(operator.name, tensors)
    divided, starts = _divide(q, axes, tensors)

    def placements(name: str, otherwise: Any) -> list[Any]:
        own = axes[name]
        return [Shard(own.index(axis)) if axis in own else otherwise[axis] for axis in divided]

    replicas = {BATCH: Replicate(), HEADS: Replicate(), None: Replicate()}
    # Each shard has only its own part of the gradient of a tensor that they all share.
    sums = {BATCH: Partial(), HEADS: Partial(), None: Replicate()}
    local = dict(arguments)
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        elif tensor.device_mesh != mesh:
            raise InvalidArgument(f"{name} is on {tensor.device_mesh}, but q is on {mesh}")
        placed = tensor.redistribute(mesh, placements(name, replicas))
        local[name] = _waited(placed.to_local(grad_placements=placements(name, sums)))
    if local.get("seed") is not None:
        local["seed"] = add_to_seed(local["seed"], seed_offset(starts[BATCH], starts[HEADS]))
    results = function(**local)
    if not isinstance(results, tuple):
        return DTensor.from_local(results, mesh, placements("out", replicas))
    out = DTensor.from_local(results[0], mesh, placements("out", replicas))
    return out, DTensor.from_local(results[1], mesh, placements("lse", replicas))


def _divisible_axes(function: str, tensors: Mapping[str, Any]) -> dict[str, Axes]:
    """Each array's axes. KV heads count as heads, and an axis that all shards share has no name."""
    axes = axes_of(function, {name: tensor.shape for name, tensor in tensors.items()})
    for name, tensor in tensors.items():
        labels = []
        for axis, size in zip(axes[name], tensor.shape, strict=True):
            is_shared = size == 1 and (axis == KV_HEADS or is_broadcast(function, name))
            labels.append("" if is_shared else HEADS if axis == KV_HEADS else axis)
        axes[name] = tuple(labels)
    return axes


def _divide(
    q: Any, axes: Mapping[str, Axes], tensors: Mapping[str, Any]
) -> tuple[list[str | None], dict[str, int]]:
    """What each axis of the mesh divides, and the sequence and head where this rank's shard starts.

    It divides nothing unless it shards q's batch or heads, and every tensor's into equal parts.
    """
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    divided: list[str | None] = []
    parts, starts = {BATCH: 1, HEADS: 1}, {BATCH: 0, HEADS: 0}
    for mesh_axis, placement in enumerate(q.placements):
        # A comparison of the type would do, but torch 2.11 traces that as false.
        is_plain_shard = isinstance(placement, Shard) and not isinstance(placement, _StridedShard)
        axis = axes["q"][placement.dim] if is_plain_shard else ""
        sizes = [t.shape[axes[n].index(axis)] for n, t in tensors.items() if axis in axes[n]]
        count = parts.get(axis, 1) * q.device_mesh.size(mesh_axis)
        # A cache may have spare rows, and then they would not line up with the queries'.
        is_uneven = any([size % count or (axis == BATCH and size != q.shape[0]) for size in sizes])
        if axis not in parts or is_uneven:
            divided.append(None)
            continue
        divided.append(axis)
        parts[axis] = count
        starts[axis] += q.device_mesh.get_local_rank(mesh_axis) * (q.shape[placement.dim] // count)
    return divided, starts


def _waited(tensor: Any) -> Any:
    """A collective's result may come in a wrapper, which holds no memory of its own."""
    wrapper = torch.distributed._functional_collectives.AsyncCollectiveTensor
    return tensor.clone() if isinstance(tensor, wrapper) else tensor
