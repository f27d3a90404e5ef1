"""Seeded random combinations of every option."""

import numpy as np
import pytest

from aot_attention._launch import driver as _driver
from checking import FP8, check, ints
from model_like import GROUPS, ModelLike

from .batches import FUNCTION, Batch, families, floats

_EMULATED_SEEDS, _ALL_SEEDS = 30, 150


def _draw_batch(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    kv_dtype, kv_heads = pick(None, None, FP8), pick(1, 1, 2, 3)
    step = 16 if kv_dtype else 8
    widest = pick(256, 256, 256, 512)
    dim = pick(64, widest // 2, widest, int(rng.integers(1, widest // step + 1)) * step)
    longest = pick(5, 70, 300, 900)
    lengths = tuple(int(n) for n in rng.integers(0, longest + 1, pick(1, 2, 3, 7)))
    return Batch(
        lengths=lengths,
        tokens=pick(1, 1, 2, 3, 8),
        heads=kv_heads * pick(*GROUPS, 8, 12),
        kv_heads=kv_heads,
        dim=dim,
        value_dim=pick(dim, dim, int(rng.integers(1, widest // step + 1)) * step),
        dtype=pick("float16", "bfloat16"),
        kv_dtype=kv_dtype,
        page_size=pick(None, None, None, 1, 3, 8, 16, 24, 64, 256),
        spare=pick(0, 1, 5),
        leftpad=pick(None, None, None, tuple(int(rng.integers(0, n + 3)) for n in lengths)),
    )


def _draw_options(rng, batch):
    requests = len(batch.lengths)
    offered = {
        "causal": True,
        "align": "top_left",
        "window": (int(rng.integers(0, 200)), int(rng.integers(0, 50))),
        "scale": float(rng.choice([-0.1, 0.0, 0.05, 0.2])),
        "softcap": 8.0,
        "alibi_slopes": floats(rng, 0.001, 0.05, requests, batch.heads),
        "sinks": floats(rng, -2, 4, batch.heads),
        "k_scale": floats(rng, 0.3, 1.5, requests, batch.kv_heads),
        "v_scale": float(rng.uniform(-2, 2)),
        "pack_gqa": bool(rng.integers(2)),
        "num_splits": int(rng.choice([1, 2, 3, 11, 256])),
    }
    return {name: value for name, value in offered.items() if rng.random() < 0.3}


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.gpu] if seed >= _EMULATED_SEEDS else [])
        for seed in range(_ALL_SEEDS)
    ],
)
def test_random_call(arch, seed):
    rng = np.random.default_rng(seed)
    batch = _draw_batch(rng)._replace(data=ModelLike.for_seed(seed))
    operands, where = batch.draw(rng)
    options = _draw_options(rng, batch)
    if rng.random() < 0.3:
        order = ints(*rng.integers(0, len(batch.lengths), len(batch.lengths)))
        vectors = {name: value[order] for name, value in where.items() if name != "page_table"}
        where |= {**vectors, "cache_batch_idx": order}
    print(batch, options)
    with _driver.override(multiprocessors=int(rng.choice([1, 5, 132]))):
        assert families(check(FUNCTION, *operands, **where, **options))[0] == "decode"
