"""The cases of suite.toml, and the work that each stands for."""

import random
import sys
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from .batches import draw_batch

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SUITE = Path(__file__).with_name("suite.toml")
LATENT, ROTARY = 512, 64
MASK_BLOCK = 128
_ITEM_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "e4m3": 1}
_MOST_RUNS = 3  # of equal requests, that a label spells out
_DECODE = {"function": "attention_with_kvcache"}
_VARLEN = {"function": "attention_varlen"}
_MLA = {"function": "mla_decode", "hk": 1, "d": LATENT + ROTARY, "dv": LATENT}
_GROUP_DEFAULTS: dict[str, dict[str, Any]] = {
    "decode": _DECODE,
    "drafts": _DECODE,
    "unpaged_decode": _DECODE,
    "paged": _DECODE,
    "fp8_cache": _DECODE,
    "ragged_decode": _DECODE,
    "decode_512": _DECODE | {"d": 512, "against_bandwidth": True},
    "ragged": _VARLEN,
    "mixed": _VARLEN,
    "serving": _VARLEN | {"causal": True},
    "serving_sweep": _VARLEN | {"causal": True},
    "nsa": {"function": "selected_attention", "causal": True},
    "backward": {"function": "attention_backward"},
    "deterministic": {"function": "attention_backward", "deterministic": True},
    "dropout": {"function": "attention_backward", "with_forward": True, "dropout": 0.1},
    "float32": {"dtype": "fp32"},
    "mla": _MLA,
    "mla_fp8": _MLA | {"kv_dtype": "e4m3"},
    "sparse_mla": _MLA | {"function": "sparse_mla", "sq": 1, "page": 1},
}
_BOTH_DIRECTIONS = ("float32", "head_dim_512")  # groups that time each shape forward and backward
# What no kernel exceeds by much: an H100's rates, to pick a unit.
_NOMINAL_FLOPS, _NOMINAL_BANDWIDTH = 800e12, 3200e9


class Request(NamedTuple):
    sq: int
    sk: int


@dataclass(frozen=True)
class Case:
    group: str
    requests: tuple[Request, ...]  # from b, sq and sk; or `requests` of those; or `lengths`
    h: int
    hk: int
    d: int
    dv: int
    dtype: str
    kv_dtype: str
    function: str = "attention"
    causal: bool = False
    window: int = 0  # the keys that a causal query sees, its own included; 0 for all
    kept_blocks: int = 0  # random blocks of keys that each head's blocks of queries see; 0 for all
    prefix: int = 0  # keys that every query sees; it sees the rest as a causal one does
    documents: tuple[int, ...] = ()  # lengths that share one row, from `lengths` with `as_ranges`
    dropout: float = 0.0
    with_forward: bool = False  # whether a backward pass's forward pass is timed too
    bias: bool = False  # additive, (1, h, sq, sk)
    page: int = 0  # the size of the cache's shuffled pages; 0 for none
    pool: int = 0  # pages that all requests choose theirs from; with 0, each has its own
    row_scales: bool = False  # whether MLA's FP8 cache has DeepSeek's rows of 656 bytes
    num_splits: int = 0  # ours; 0 leaves it to the library, as the peers always do
    shared_blocks: int = 0  # selected blocks that each run of `shared_by` tokens has in common
    shared_by: int = 64
    deterministic: bool = False
    sustained: bool = False
    against: tuple["Case", ...] = ()
    against_bandwidth: bool = False

    @property
    def is_packed(self) -> bool:
        return self.function.startswith("attention_varlen")

    @property
    def is_mla(self) -> bool:
        return self.function in ("mla_decode", "sparse_mla")

    @property
    def is_backward(self) -> bool:
        return self.function.endswith("_backward")

    @property
    def has_cache(self) -> bool:
        """Its keys' lengths are then read on the GPU."""
        return bool(self.page) or self.function in ("attention_with_kvcache", "mla_decode")

    @property
    def has_baseline(self) -> bool:
        return bool(self.against) or self.against_bandwidth

    @property
    def is_patterned(self) -> bool:
        return bool(self.kept_blocks or self.prefix or self.documents)

    @property
    def is_held_to_baseline(self) -> bool:
        """A pattern's baseline is only shown: its ratio is to the peers."""
        return self.has_baseline and not self.is_patterned

    @property
    def is_sparse(self) -> bool:
        """The peers then compute dense causal attention, whose FLOPs are the case's."""
        return self.function in ("selected_attention", "nsa.attention")

    @property
    def longest(self) -> Request:
        return Request(*map(max, zip(*self.requests, strict=True)))

    @property
    def flops(self) -> float:
        forward = 2 * self.h * (self.d + self.dv) * sum(map(self._scores, self.requests))
        return (2.5 + self.with_forward) * forward if self.is_backward else forward

    def _scores(self, request: Request) -> float:
        sq, sk = request
        if self.kept_blocks:
            return sq * self.kept_blocks * MASK_BLOCK
        if self.prefix:
            return (sq * sq + self.prefix**2) / 2
        if self.documents:
            return sum(n * n for n in self.documents) / (1 + self.causal)
        if self.window:
            return sum(min(seen, self.window) for seen in range(sk - sq + 1, sk + 1))
        return sq * sk - self.causal * sq * sq / 2

    @property
    def bytes(self) -> int:
        queries, keys = map(sum, zip(*self.requests, strict=True))
        key_width = self.d if self.is_mla else self.d + self.dv
        keys = min(keys, self.pool * self.page or keys)
        item_bytes = _ITEM_BYTES[self.dtype]
        query_bytes = self.h * (self.d * item_bytes + self.dv * max(item_bytes, 2))
        return int(queries * query_bytes + keys * self.hk * key_width * _ITEM_BYTES[self.kv_dtype])

    @property
    def is_memory_bound(self) -> bool:
        reading, computing = self.bytes / _NOMINAL_BANDWIDTH, self.flops / _NOMINAL_FLOPS
        return self.has_cache and reading > 2 * computing

    @property
    def label(self) -> str:
        runs = [(len(list(same)), *request) for request, same in groupby(self.requests)]
        sizes = " + ".join(f"b={b} sq={sq}" + f" sk={sk}" * (sk != sq) for b, sq, sk in runs)
        if len(runs) > _MOST_RUNS:
            sq, sk = map(_span, zip(*self.requests, strict=True))
            sizes = f"b={len(self.requests)} sq={sq}" + f" sk={sk}" * (sk != sq)
        widths = not self.is_mla
        optional = {
            f"hk={self.hk}": widths and self.hk != self.h,
            f"d={self.d}": widths,
            f"dv={self.dv}": widths and self.dv != self.d,
            self.dtype: self.dtype != "bf16",
            f"kv={self.kv_dtype}": self.kv_dtype != self.dtype,
            "causal": self.causal,
            f"window={self.window}": self.window,
            f"blocks={self.kept_blocks}": self.kept_blocks,
            f"prefix={self.prefix}": self.prefix,
            f"documents={len(self.documents)}": self.documents,
            f"dropout={self.dropout}": self.dropout,
            "fwd+bwd": self.with_forward,
            "bwd": self.is_backward and self.group in _BOTH_DIRECTIONS,
            "bias": self.bias,
            "deterministic": self.deterministic,
            "rows=656": self.row_scales,
            f"page={self.page}": self.page and self.function != "sparse_mla",
            f"pool={self.pool}": self.pool,
            f"splits={self.num_splits}": self.num_splits,
            f"shared={self.shared_blocks}": self.shared_blocks,
            "whole": self.function == "nsa.attention",
        }
        return " ".join([sizes, f"h={self.h}", *(text for text, on in optional.items() if on)])


def load(path: Path = SUITE) -> list[Case]:
    groups = tomllib.loads(path.read_text())
    return [
        parse(group, drawn)
        for group, entries in groups.items()
        for entry in entries
        for drawn in (map(draw_batch, range(entry["random"])) if "random" in entry else [entry])
    ]


def parse(group: str, entry: dict[str, Any]) -> Case:
    fields = _GROUP_DEFAULTS.get(group, {}) | entry
    changes = fields.pop("against", ())
    against = tuple(parse(group, fields | change) for change in changes)
    if fields.pop("as_ranges", False):
        fields["documents"] = tuple(fields.pop("lengths"))
        runs = [{"b": 1, "sq": sum(fields["documents"])}]
    elif "lengths" in fields:
        runs = [{"b": 1, "sq": length} for length in fields.pop("lengths")]
    elif "requests" in fields:
        runs = fields.pop("requests")
    else:
        runs = [{key: fields.pop(key) for key in ("b", "sq", "sk") if key in fields}]
    requests = tuple(request for run in runs for request in _requests(**run))
    dtype = fields.get("dtype", "bf16")
    defaults = {"hk": fields["h"], "dv": fields["d"], "dtype": dtype, "kv_dtype": dtype}
    return Case(group, requests, **defaults | fields, against=against)


def _requests(b: int, sq: int, sk: int | list[int] | None = None) -> list[Request]:
    """A pair for `sk` spreads the lengths evenly between its two, in a fixed random order."""
    if not isinstance(sk, list):
        return [Request(sq, sq if sk is None else sk)] * b
    least, most = sk
    lengths = [least + (most - least) * index // max(b - 1, 1) for index in range(b)]
    return [Request(sq, length) for length in random.Random(0).sample(lengths, b)]


def _span(lengths: tuple[int, ...]) -> str:
    return "..".join(map(str, sorted({min(lengths), max(lengths)})))
