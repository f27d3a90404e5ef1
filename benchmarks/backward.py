"""Checks and times gradients. A contender's time is that of forward and backward, less forward."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.cuda import CUDAGraph

import aot_attention

from . import timing
from .contenders import PEERS, CannotRun
from .inputs import Inputs, make_inputs
from .measure import Build, Row, WrongResult, baseline_of
from .suite import Case

_TOLERANCE = {"bf16": 0.015, "fp16": 0.003}  # of a gradient's error, relative to its norm
_ROWS_AT_ONCE = 2048

Backward: TypeAlias = Callable[[Tensor], tuple[Tensor, ...]]
Trainer: TypeAlias = Callable[[Case, Inputs], Backward]  # runs the forward pass


class _Graphs(NamedTuple):
    forward: CUDAGraph
    both: CUDAGraph
    kept: object  # what they write


def measure(case: Case, builds: list[Build], peers: list[str], method: timing.Method) -> Row:
    """One set of inputs is enough: in every case of the suite, it is several times L2."""
    row, inputs = Row(case), make_inputs(case, "cuda")
    grad_out = torch.randn(*inputs.q.shape[:-1], case.dv, dtype=inputs.q.dtype, device="cuda")
    expected = expected_gradients(case, inputs, grad_out)
    graphs: dict[str, _Graphs] = {}

    def enter(name: str, trainer: Trainer, own: Case) -> None:
        with row.excusing(name):
            graphs[name] = _record(partial(trainer, own, inputs), grad_out, expected, case.dtype)

    for peer in [] if case.against else peers:
        enter(peer, partial(_through_autograd, peer), case)
    for build in builds:
        with build.selected():
            enter(build.name, _ours, case)
            for other in case.against:
                enter(baseline_of(build.name), _ours, other)
    timed = {f"{name} forward": each.forward for name, each in graphs.items()}
    times = timing.rested(timed | {name: each.both for name, each in graphs.items()}, method)
    row.seconds = {name: times[name] - times[f"{name} forward"] for name in graphs}
    return row


def _ours(case: Case, inputs: Inputs) -> Backward:
    operands = inputs.q, inputs.k, inputs.v
    saved = aot_attention.attention(*operands, causal=case.causal, return_lse=True)
    return lambda grad_out: aot_attention.attention_backward(
        grad_out, *operands, *saved, causal=case.causal, deterministic=case.deterministic
    )[:3]


def _through_autograd(peer: str, case: Case, inputs: Inputs) -> Backward:
    if peer == "FA3":
        raise CannotRun("this FA3 build has no backward")
    q, k, v = (array.detach().requires_grad_() for array in (inputs.q, inputs.k, inputs.v))
    out = PEERS[peer](case, inputs._replace(q=q, k=k, v=v))
    return lambda grad_out: torch.autograd.grad(out, (q, k, v), grad_out)


def _record(
    forward: Callable[[], Backward], grad_out: Tensor, expected: list[Tensor], dtype: str
) -> _Graphs:
    """Checks what the very graph that is timed writes."""
    forward()(grad_out)  # loads kernels and builds plans
    first, kept = timing.capture(forward)
    both, gradients = timing.capture(lambda: forward()(grad_out))
    for gradient in gradients:
        gradient.fill_(math.nan)
    both.replay()
    if problem := fault(gradients, expected, dtype):
        raise WrongResult(f"wrong result: {problem}")
    return _Graphs(first, both, (kept, gradients))


def expected_gradients(case: Case, inputs: Inputs, grad_out: Tensor) -> list[Tensor]:
    """By autograd in float32, for the last KV head of the last sequence."""
    group, (sq, sk) = case.h // case.hk, case.longest
    q, k, v = (
        array[-1, :, -heads:].transpose(0, 1).float().detach().requires_grad_()
        for array, heads in ((inputs.q, group), (inputs.k, 1), (inputs.v, 1))
    )
    for rows in torch.arange(sq, device=q.device).split(_ROWS_AT_ONCE):
        scores = q[:, rows] @ k.mT * case.d**-0.5
        if case.causal:
            ahead = torch.arange(sk, device=q.device) > (rows + sk - sq)[:, None]
            scores = scores.masked_fill(ahead, -math.inf)
        flow = grad_out[-1, rows, -group:].transpose(0, 1).float()
        torch.autograd.backward(scores.softmax(-1) @ v, flow)
    return [array.grad.transpose(0, 1) for array in (q, k, v) if array.grad is not None]


def fault(gradients: tuple[Tensor, ...], expected: list[Tensor], dtype: str) -> str | None:
    """What is wrong with the gradients of q, k and v, if anything."""
    for name, gradient, right in zip("qkv", gradients, expected, strict=True):
        if not torch.isfinite(gradient).all():
            return f"the gradient of {name} is not finite"
        error = float((gradient[-1, :, -right.shape[1] :] - right).norm() / right.norm())
        if not error <= _TOLERANCE[dtype]:
            return f"the gradient of {name} is off by {error:.1%}"
    return None
