"""Causal attention over a sequence that is divided among GPUs, with gradients.

Run: torchrun --nproc-per-node 2 examples/context_parallel.py

Each rank keeps its queries and passes keys and values round a ring. The logic is tested with two
processes on the CPU. It has not run on several GPUs.
"""

import os
from functools import partial
from typing import Any

import torch
from torch import distributed

from aot_attention.torch import attention, merge_states


def _pass_on(tensor: torch.Tensor, step: int) -> torch.Tensor:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    sent = tensor.contiguous()
    received = torch.empty_like(sent)
    transfers = [
        distributed.P2POp(distributed.isend, sent, (rank + step) % ranks),
        distributed.P2POp(distributed.irecv, received, (rank - step) % ranks),
    ]
    for transfer in distributed.batch_isend_irecv(transfers):
        transfer.wait()
    return received


class _RingStep(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(_: Any, tensor: torch.Tensor) -> torch.Tensor:
        return _pass_on(tensor, 1)

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _pass_on(gradient, -1)


def ring_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Rank r holds the r-th of equal pieces of each sequence: (batch, piece, heads, dim)."""
    no_keys = torch.zeros(len(q), dtype=torch.int32, device=q.device)
    kv = torch.stack([k, v])
    parts = [attention(q, k, v, causal=True, return_lse=True)]
    for step in range(1, distributed.get_world_size()):
        kv = _RingStep.apply(kv)
        # A later piece is masked and not skipped, so that every rank's backward pass has each step.
        is_later = step > distributed.get_rank()
        used = no_keys if is_later else None
        parts.append(attention(q, kv[0], kv[1], seqused_k=used, return_lse=True))
    outs, lses = zip(*parts, strict=True)
    return merge_states(torch.stack(outs), torch.stack(lses))[0]


def compare(device: str, piece: int) -> float:
    """The largest difference from attention on one device, in the output or any gradient."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    whole = torch.randn(4, 1, ranks * piece, 4, 64).to(device, torch.bfloat16)
    own = slice(rank * piece, (rank + 1) * piece)
    results = []
    for function, (*inputs, grad_out) in (
        (partial(attention, causal=True), whole),
        (ring_attention, whole[:, :, own]),
    ):
        inputs = [tensor.clone().requires_grad_() for tensor in inputs]
        out = function(*inputs)
        results.append(torch.stack([out.detach(), *torch.autograd.grad(out, inputs, grad_out)]))
    return float((results[0][:, :, own] - results[1]).abs().max())


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl")
    difference = compare("cuda", piece=4096)
    print(f"rank {distributed.get_rank()}: ring and whole differ by {difference:.4f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
