"""Random inputs for a case, and the check of a result on sampled rows."""

import random
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from . import masks, sparse
from .suite import Case

_DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
}
# Of one row's error, relative to its length. Rounding gives about a third of this; in bf16, one
# lost block of 64 keys in 64k gives twice this. TF32 gives over ten times the figure of fp32.
_TOLERANCE = {"fp32": 3e-5, "bf16": 0.015, "fp16": 0.003, "e4m3": 0.12}
_SAMPLED_ROWS = 30
_NOISE_SPREAD = 1.5


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor  # for MLA, the first columns of k
    bias: Tensor | None
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    key_lengths: Tensor
    page_table: Tensor | None
    selection: sparse.Selection | None
    pattern: masks.Pattern | None


def make_inputs(case: Case, device: str) -> Inputs:
    def normal(dtype: str, *shape: int) -> Tensor:
        drawn = torch.bfloat16 if dtype == "e4m3" else _DTYPES[dtype]
        return torch.randn(shape, dtype=drawn, device=device).to(_DTYPES[dtype])

    def integers(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    queries, keys = (list(each) for each in zip(*case.requests, strict=True))
    query_rows, key_rows = (
        (sum(each),) if case.is_packed else (len(each), max(each)) for each in (queries, keys)
    )
    page_table = None
    if case.pool:
        order = torch.rand(len(keys), case.pool, device=device)
        page_table = order.topk(-(-max(keys) // case.page)).indices.int()
        key_rows = (case.pool, case.page)
    elif case.page:
        counts = [-(-length // case.page) for length in keys]
        pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
        page_table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).to(device)
        key_rows = (sum(counts), case.page)
    k = normal(case.kv_dtype, *key_rows, case.hk, case.d)
    return Inputs(
        q=normal(case.dtype, *query_rows, case.h, case.d),
        k=k,
        v=k[..., : case.dv] if case.is_mla else normal(case.kv_dtype, *key_rows, case.hk, case.dv),
        bias=normal(case.dtype, 1, case.h, *case.longest) if case.bias else None,
        cu_seqlens_q=integers([0, *accumulate(queries)]),
        cu_seqlens_k=integers([0, *accumulate(keys)]),
        key_lengths=integers(keys),
        page_table=page_table,
        selection=sparse.draw_selection(case, device) if case.is_sparse else None,
        pattern=masks.draw_pattern(case, device) if case.is_patterned else None,
    )


def rows_of(case: Case, array: Tensor, entry: int, axis: str) -> Tensor:
    """A request's part of an array without pages, whose rows are counted by "sq" or "sk"."""
    if not case.is_packed:
        return array[entry] if array.ndim == 4 else array[entry, None]  # sparse_mla has only tokens
    return array.split([getattr(request, axis) for request in case.requests])[entry]


def dropout_fault(case: Case, actual: Tensor, undropped: Tensor) -> str | None:
    """Each library draws its own mask, so only the size of the noise that it adds is known."""
    noise = float((actual - undropped).norm() / undropped.norm())
    usual = (case.dropout / (1 - case.dropout)) ** 0.5
    if 1 / _NOISE_SPREAD <= noise / usual <= _NOISE_SPREAD:
        return None
    return f"off by {noise:.1%}, where dropout makes it {usual:.1%}"


class Expected:
    """Float32 attention for some rows of some requests, every head of them."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        self._case, self._inputs = case, inputs
        chance, batch = random.Random(0), len(case.requests)
        self._samples = []
        for entry in {0, batch - 1, *chance.sample(range(batch), min(batch, 2))}:
            sq = case.requests[entry].sq
            picked = sorted({0, sq - 1, *chance.sample(range(sq), min(sq, _SAMPLED_ROWS))})
            rows = torch.tensor(picked, device=inputs.q.device)
            self._samples.append((entry, rows, self._attend(entry, rows)))

    def fault(self, out: Tensor) -> str | None:
        """What is wrong with an output, if anything."""
        if not torch.isfinite(out).all():
            return "it is not finite"
        for entry, rows, expected in self._samples:
            actual, lengths = rows_of(self._case, out, entry, "sq")[rows], expected.norm(dim=-1)
            if self._case.dropout:
                alike = (array / lengths[..., None] for array in (actual, expected))
                if fault := dropout_fault(self._case, *alike):
                    return f"request {entry} is {fault}"
                continue
            error = float(((actual - expected).norm(dim=-1) / lengths).max())
            if not error <= _TOLERANCE[self._case.dtype]:
                return f"a row of request {entry} is off by {100 * error:.2g}%"
        return None

    def _keys(self, array: Tensor, entry: int) -> Tensor:
        case, table = self._case, self._inputs.page_table
        if table is not None:
            pages = array.view(torch.uint8)[table[entry].long()].view(array.dtype)
            rows = pages.flatten(0, 1)
        else:
            rows = rows_of(case, array, entry, "sk")
        return rows[: case.requests[entry].sk].float()

    def _attend(self, entry: int, rows: Tensor) -> Tensor:
        case, inputs = self._case, self._inputs
        sq, sk = case.requests[entry]
        q = rows_of(case, inputs.q, entry, "sq").float()[rows].unflatten(1, (case.hk, -1))
        if case.is_sparse and inputs.selection is not None:
            block_indices, gates = (array[entry, rows] for array in inputs.selection)
            k, v = inputs.k[entry], inputs.v[entry]
            if case.function == "nsa.attention":
                return sparse.attend_whole(q, k, v, rows, gates)
            return sparse.attend_selected(q, k.float(), v.float(), rows, block_indices)
        scores = torch.einsum("ihgd,jhd->hgij", q, self._keys(inputs.k, entry)) * case.d**-0.5
        if inputs.bias is not None:
            scores += inputs.bias[0][:, rows].unflatten(0, (case.hk, -1))
        behind = (rows + sk - sq)[:, None] - torch.arange(sk, device=rows.device)
        if case.causal:
            scores.masked_fill_((behind < 0) | (behind >= (case.window or sk)), -torch.inf)
        if inputs.pattern is not None:
            kept = inputs.pattern.keeps(rows, sk).expand(case.h, -1, -1)
            scores.masked_fill_(~kept.unflatten(0, (case.hk, -1)), -torch.inf)
        mixed = torch.einsum("hgij,jhd->ihgd", scores.softmax(-1), self._keys(inputs.v, entry))
        return mixed.flatten(1, 2)
