"""Checks and times gradients. The forward pass is timed too only if the case says so."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from . import timing
from .contenders import Backward, Trainer, our_backward
from .inputs import Inputs, dropout_fault, make_inputs, rows_of
from .measure import Build, Row, WrongResult, baseline_of
from .peers import Peer
from .suite import Case

# Of a gradient's error, relative to its norm.
_TOLERANCE = {"fp32": 3e-5, "bf16": 0.015, "fp16": 0.003}
_ROWS_AT_ONCE = 2048


def measure(
    case: Case, builds: list[Build], peers: Mapping[str, Peer], method: timing.Method
) -> Row:
    """One set of inputs is enough: in every case of the suite, it is several times L2."""
    row, workloads = Row(case), {own: _workload(own) for own in (case, *case.against)}
    recordings: dict[str, timing.Recording] = {}

    def enter(name: str, trainer: Trainer, own: Case) -> None:
        inputs, grad_out, expected = workloads[own]
        with row.excusing(name):
            recordings[name] = _record(own, trainer(own, inputs), grad_out, expected)

    for name, peer in peers.items():
        enter(name, peer.backward, case)
    for build in builds:
        with build.selected():
            enter(build.name, our_backward, case)
            for other in case.against:
                enter(baseline_of(build.name), our_backward, other)
    row.seconds = timing.rested(recordings, method, peers)
    return row


def _workload(case: Case) -> tuple[Inputs, Tensor, list[Tensor]]:
    """The inputs, the output's gradient, and the gradients that are expected."""
    inputs = make_inputs(case, "cuda")
    grad_out = torch.randn(*inputs.q.shape[:-1], case.dv, dtype=inputs.q.dtype, device="cuda")
    return inputs, grad_out, expected_gradients(case, inputs, grad_out)


def _record(
    case: Case, backward: Backward, grad_out: Tensor, expected: list[Tensor]
) -> timing.Recording:
    """Checks what the very graph that is timed writes."""
    recording = timing.record([lambda: backward(grad_out)])
    if problem := fault(case, recording.replay_afresh(), expected):
        raise WrongResult(f"wrong result: {problem}")
    return recording


def expected_gradients(case: Case, inputs: Inputs, grad_out: Tensor) -> list[Tensor]:
    """By autograd in float32, for the last KV head of the checked request."""
    entry, group = _checked_request(case), case.h // case.hk
    sq, sk = case.requests[entry]
    q, k, v, flow = (
        rows_of(case, array, entry, axis)[:, -heads:].transpose(0, 1).float().detach()
        for array, axis, heads in (
            (inputs.q, "sq", group),
            (inputs.k, "sk", 1),
            (inputs.v, "sk", 1),
            (grad_out, "sq", group),
        )
    )
    for array in (q, k, v):
        array.requires_grad_()
    for rows in torch.arange(sq, device=q.device).split(_ROWS_AT_ONCE):
        scores = q[:, rows] @ k.mT * case.d**-0.5
        if case.causal:
            behind = (rows + sk - sq)[:, None] - torch.arange(sk, device=q.device)
            scores = scores.masked_fill((behind < 0) | (behind >= (case.window or sk)), -math.inf)
        if inputs.pattern is not None:
            kept = inputs.pattern.keeps(rows, sk, slice(-group, None))
            scores = scores.masked_fill(~kept, -math.inf)
        torch.autograd.backward(scores.softmax(-1) @ v, flow[:, rows])
    return [array.grad.transpose(0, 1) for array in (q, k, v) if array.grad is not None]


def fault(case: Case, gradients: tuple[Tensor, ...], expected: list[Tensor]) -> str | None:
    """What is wrong with the gradients of q, k and v, if anything."""
    for name, gradient, right in zip("qkv", gradients, expected, strict=True):
        if not torch.isfinite(gradient).all():
            return f"the gradient of {name} is not finite"
        own = rows_of(case, gradient, _checked_request(case), "sq" if name == "q" else "sk")
        own = own[:, -right.shape[1] :]
        if case.dropout:
            if problem := dropout_fault(case, own, right):
                return f"the gradient of {name} is {problem}"
            continue
        error = float((own - right).norm() / right.norm())
        if not error <= _TOLERANCE[case.dtype]:
            return f"the gradient of {name} is off by {100 * error:.2g}%"
    return None


def _checked_request(case: Case) -> int:
    """The last of the longest."""
    return max(range(len(case.requests)), key=lambda entry: (case.requests[entry], entry))
