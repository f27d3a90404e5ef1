"""The launches of a backward pass: preprocess, the main kernel, postprocess and the reductions."""

import math
from functools import partial
from typing import NamedTuple

from ..._catalog import Kernel
from ..._plan import WORKSPACE, Address, Argument
from ..core.arguments import dropout_arguments, mask_arguments, modifier_arguments, strided
from ..core.builder import PlanBuilder, ceil_div
from ..core.problem import Lengths, Problem
from ..core.selection import candidates_for
from ..core.tensor_maps import rows_map
from ..core.view import View
from .order import Grid, choose_splits, count_load, dense_order, packs_keys, plan_key_tiles
from .reduce import plan_reduce
from .workspace import ROW_AXES, QueryRows, Workspace

_FAMILIES = (
    "backward_hopper",
    "backward_two_sweeps",
    "backward_wide",
    "backward_pipelined",
    "backward_ampere",
    "backward_mma",
)
_SURVEY_BLOCKS = 8  # that a multiprocessor holds at once


class Backward(NamedTuple):
    """A checked call. Its arrays have the axes of the forward problem's, but for the last two."""

    forward: Problem
    grad_out: View
    grad_lse: View | None
    grad_q: View
    grad_k: View
    grad_v: View
    grad_bias: View | None = None  # with the caller's own shape
    grad_sinks: View | None = None
    deterministic: bool = False


def plan_backward(builder: PlanBuilder, backward: Backward) -> None:
    """Every array of rows must be vectorized."""
    problem = backward.forward
    kernel = choose_kernel(builder, problem, _FAMILIES)
    rows = QueryRows(
        out=problem.out,
        grad_out=backward.grad_out,
        grad_q=backward.grad_q,
        lse=problem.lse,
        grad_lse=backward.grad_lse,
        lengths=problem.lengths or Lengths(),
        group=problem.group if problem.q.shape[2] else 1,
        mask=problem.mask,
        most_keys=problem.k.shape[1],
    )
    workspace = Workspace(builder, rows, problem.scores, kernel, kernel.size("tile_rows"))
    dbias_accum = _plan_dbias_accum(builder, backward, kernel)
    workspace.preprocess()
    if has_keys(problem):
        splits = choose_splits(builder, problem, kernel)
        tiles, arguments = plan_key_tiles(builder, problem, kernel, splits)
        grid = Grid(min(tiles, builder.device.multiprocessors), splits)
        arguments |= dense_order(builder, problem, kernel, grid, backward.deterministic)
        arguments |= workspace.arguments | _bias_arguments(dbias_accum, problem)
        arguments |= dropout_arguments(problem.dropout)
        arguments["surveys"] = _plan_survey(builder, problem, kernel, tiles, arguments)
        launch_tiles(builder, backward, kernel, grid, arguments)
    else:
        builder.excuse_inputs()
    workspace.postprocess()
    if dbias_accum is not None and backward.grad_bias is not None:
        plan_reduce(builder, dbias_accum, backward.grad_bias)
    if backward.grad_sinks is not None:
        plan_reduce(builder, workspace.sink_terms, backward.grad_sinks)


def has_keys(problem: Problem) -> bool:
    """Packed rows outside every sequence count, since their gradients must be written."""
    return bool(math.prod(problem.k.shape[1:]) and (problem.k.shape[0] or packs_keys(problem)))


def choose_kernel(builder: PlanBuilder, problem: Problem, families: tuple[str, ...]) -> Kernel:
    load = partial(count_load, builder, problem)
    return builder.choose(candidates_for(builder.device, problem, *families), load, load)


def _plan_survey(
    builder: PlanBuilder, problem: Problem, main: Kernel, tiles: int, work: dict[str, Argument]
) -> Argument:
    """Launches the kernel that counts each tile's steps, if masks in arrays may skip some."""
    if not problem.mask.has_arrays:
        return 0
    kernel = builder.kernel("backward_survey")
    surveys = builder.scratch((tiles, kernel.size("survey_bytes")), "uint8").address
    arguments = {
        **work,
        **mask_arguments(problem),
        **{name: main.size(name) for name in ("tile_rows", "tile_keys")},
        "query_rows": problem.q.shape[1],
        "surveys": surveys,
    }
    resident = builder.device.multiprocessors * _SURVEY_BLOCKS
    builder.launch(
        kernel, min(ceil_div(32 * tiles, kernel.threads), resident), arguments, feeds=surveys
    )
    return surveys


def _plan_dbias_accum(builder: PlanBuilder, backward: Backward, kernel: Kernel) -> View | None:
    """Float32 (batch, heads, queries, keys), with fewer along the axes that are added up in it.

    In a fixed order no two threads may add to one element. Only blocks of queries can then share
    one, since a thread has the same keys and the same place in each.
    """
    bias, gradient = backward.forward.scores.bias, backward.grad_bias
    if bias is None or gradient is None:
        return None
    shape = (1,) * (4 - len(gradient.shape)) + gradient.shape
    if backward.deterministic:
        batch, heads, queries, keys = bias.shape
        rows = min(queries, kernel.size("tile_rows")) if shape[2] == 1 else queries
        shape = (batch, heads, rows, keys)
    accum = builder.scratch(shape, "float32")
    builder.clear(accum.address, math.prod(shape) * accum.item_bytes)
    return accum


def _bias_arguments(accum: View | None, problem: Problem) -> dict[str, Argument]:
    is_folded = accum is not None and accum.shape[2] < problem.q.shape[1]
    return {
        **modifier_arguments(problem.scores),
        **strided("dbias_accum", accum, "batch", "head", "row", "key"),
        "bias_row_mask": accum.shape[2] - 1 if accum and is_folded else -1,
    }


def launch_tiles(
    builder: PlanBuilder,
    backward: Backward,
    kernel: Kernel,
    grid: Grid,
    arguments: dict[str, Argument],
) -> None:
    """Adds the arrays and the mask to the main kernel's arguments, and launches it."""
    problem, splits = backward.forward, grid.splits
    arguments |= mask_arguments(problem) | {"query_rows": problem.q.shape[1]}
    arguments["deterministic"] = int(backward.deterministic)
    sources = {"q": problem.q, "grad_out": backward.grad_out, "k": problem.k, "v": problem.v}
    for name, view in sources.items():
        if f"{name}_map" not in kernel.parameters:
            arguments |= strided(name, view, *ROW_AXES)
            continue
        rows = kernel.size("tile_keys" if name in "kv" else "tile_rows")
        view = view if view.shape[2] else view._replace(shape=(0, *view.shape[1:]))
        arguments |= rows_map(name, view, rows, kernel.size(f"{name}_span"), Address(WORKSPACE))

    reductions = []
    for name, target in (("grad_k", backward.grad_k), ("grad_v", backward.grad_v)):
        written = target
        if splits > 1:
            shape = (1 if packs_keys(problem) else target.shape[0], *target.shape[1:])
            batch, keys, kv_heads, width = shape
            written = builder.scratch((batch, keys, kv_heads * splits, width), "float32")
            strides = (width, *written.strides[:2], width * splits, 1)
            partials = written._replace(shape=(splits, *shape), strides=strides)
            reductions.append((partials, target._replace(shape=shape)))
        arguments |= strided(name, written, *ROW_AXES)
    builder.launch(kernel, grid.blocks, arguments)
    for partials, target in reductions:
        plan_reduce(builder, partials, target)
