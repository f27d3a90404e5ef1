"""Loads every kernel of the current GPU, and checks each function at small shapes."""

from collections import Counter
from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.typing import NDArray

from .. import _driver, _native
from .._errors import Unsupported
from .._preload import preload
from .comparison import Case, Random, compare


def _ints(*values: object) -> NDArray[np.int32]:
    return np.array(values, np.int32)


def _bf16(*shape: int) -> Random:
    return Random(shape, "bfloat16")


def _cases() -> Iterator[Case]:
    for dtype, dim, causal in product(("float16", "bfloat16"), (64, 128, 256), (False, True)):
        q, kv = Random((1, 70, 4, dim), dtype), Random((1, 150, 2, dim), dtype)
        title = f"{dtype}, head dim {dim}" + ", causal" * causal
        yield Case(title, "attention", (q, kv, kv), {"causal": causal, "return_lse": True})

    q, kv = _bf16(2, 70, 4, 128), _bf16(2, 150, 2, 128)
    extras: dict[str, dict[str, object]] = {
        "window and sinks": {"window": (40, 3), "sinks": Random((4,), "float32")},
        "softcap and bias": {"softcap": 20.0, "bias": _bf16(1, 4, 70, 150)},
        "padded batch": {"seqused_q": _ints(70, 9), "seqused_k": _ints(31, 150)},
    }
    for title, options in extras.items():
        yield Case(title, "attention", (q, kv, kv), options)
    yield Case("head dim 100", "attention", (_bf16(1, 33, 2, 100),) * 3, {})

    tokens, offsets = _bf16(150, 2, 128), _ints(0, 1, 1, 150)
    packed = (tokens, tokens, tokens, offsets, offsets)
    yield Case("ragged, causal", "attention_varlen", packed, {"causal": True})
    states = (_bf16(3, 1, 20, 2, 64), Random((3, 1, 2, 20), "float32"))
    yield Case("three parts", "merge_states", states, {})
    tables = (Random((40, 32), "float32"),) * 2
    yield Case("half the head dim", "apply_rotary", (_bf16(2, 9, 2, 128), *tables), {"offsets": 5})
    new, pages = _bf16(2, 3, 2, 128), _bf16(6, 16, 2, 128)
    paging = {"cache_seqlens": _ints(15, 40), "page_table": _ints([4, 0, 2], [1, 5, 3])}
    yield Case("paged", "append_kv", (new, new, pages, pages), paging)
    yield Case("paged", "attention_with_kvcache", (_bf16(2, 1, 8, 128), pages, pages), paging)
    latents = (_bf16(2, 1, 16, 512), _bf16(2, 1, 16, 64), _bf16(6, 16, 512), _bf16(6, 16, 64))
    yield Case("paged", "mla_decode", latents, {"scale": 576**-0.5, **paging})


def main() -> int:
    device = _driver.device(_native.current_device())
    print(f"Loaded {len(preload())} kernels on {device.name}.")
    outcomes: Counter[str] = Counter()
    for case in _cases():
        try:
            verdict = compare(case)
            outcome, detail = "passed" if verdict.passed else "FAILED", str(verdict)
        except Unsupported as error:  # in a build from a smaller manifest
            outcome, detail = "skipped", str(error)
        outcomes[outcome] += 1
        print(f"{outcome:<8}{case.function_name}, {case.title}: {detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return 0 if outcomes["passed"] and not outcomes["FAILED"] else 1
