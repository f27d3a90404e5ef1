"""Seeded random combinations of every option."""

import numpy as np
import pytest

from aot_attention._launch import driver as _driver
from checking import FP8, check, guarded, ints, normal, output_dtype
from device_views import padded, shifted, stepped, transposed
from model_like import GROUPS, ModelLike

from .operands import Heads, factors, random_ranges, slopes

EMULATED_DRAWS, DRAWS = 60, 250


class Draw:
    """One call: the function's `name`, its `args` and its `options`."""

    def __init__(self, seed, arch):
        self.rng = np.random.default_rng(seed)
        self.kind = ("batched", "packed", "paged")[seed % 3]
        self.shape = self._heads(arch)._replace(data=ModelLike.for_seed(seed))
        batch = self.pick(1, 2, 3, 5)
        self.queries = [self._length(min(900 // self.shape.heads, 400)) for _ in range(batch)]
        self.keys = [self._length(700) for _ in range(batch)]
        # Enough values that the baseline's largest error is no matter of luck.
        self.queries[0], self.keys[0] = self.queries[0] + 8, self.keys[0] + 8
        self.options = self._scores(batch)
        self.name = "attention" if self.kind == "batched" else "attention_varlen"
        q, k, v, *starts = self._batched() if self.kind == "batched" else self._packed()
        k, v = (self._layout(array, may_copy=self.kind != "paged") for array in (k, v))
        self.args = (self._layout(q), k, v, *starts)
        self.options["out"] = self._layout(guarded((*q.shape[:-1], v.shape[-1]), output_dtype(q)))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def _length(self, most):
        return self.pick(0, 1, *map(int, self.rng.integers(2, most, 6)))

    def _heads(self, arch):
        dtype = self.pick("float16", "bfloat16")
        kv_dtype = self.pick(dtype, dtype, FP8)
        if kv_dtype == FP8 and self.chance(0.5) and arch == "sm_90":
            dtype = FP8
        needs_vectors = dtype == FP8 or self.kind == "paged"
        step = (16 if kv_dtype == FP8 else 8) if needs_vectors else self.pick(1, 8, 8)
        dim, other = (
            self.pick(64, 96, 128, 192, 256, *(step * self.rng.integers(1, 256 // step + 1, 3)))
            for _ in range(2)
        )
        kv_heads, group = self.pick(1, 1, 2), self.pick(*GROUPS)
        value_dim = self.pick(dim, dim, other)
        return Heads(kv_heads * group, kv_heads, int(dim), int(value_dim), dtype, kv_dtype)

    def _scores(self, batch):
        rng, (heads, kv_heads, *_) = self.rng, self.shape
        sides = (None, 0, 1, *map(int, rng.integers(2, 300, 3)))
        choices = {  # each one's probability, and its value
            "causal": (0.5, True),
            "align": (0.3, "top_left"),
            "window": (0.4, (self.pick(*sides), self.pick(*sides))),
            "scale": (0.3, self.pick(0.0, -0.07, 0.02, 0.2)),
            "softcap": (0.2, self.pick(1.0, 30.0)),
            "alibi_slopes": (0.2, slopes(rng, *self.pick((heads,), (batch, heads)))),
            "sinks": (0.3, normal(rng, heads, "float32")),
            "pack_gqa": (0.6, self.chance(0.5)),
            "return_lse": (0.2, False),
        }
        for name in ("q_scale", "k_scale", "v_scale"):
            sizes = self.pick((batch, kv_heads), (batch, 1), (kv_heads,), ())
            choices[name] = (0.25, self.pick(0.6, -1.3, factors(rng, *sizes, 1)[..., 0]))
        return {name: value for name, (odds, value) in choices.items() if self.chance(odds)}

    def _batched(self):
        queries, keys, batch = max(self.queries), max(self.keys), len(self.keys)
        q, k, v = self.shape.batched(self.rng, queries, keys, batch)
        for name, used, arrays in (("q", self.queries, [q]), ("k", self.keys, [k, v])):
            if self.chance(0.4):
                self.options[f"seqused_{name}"] = ints(*used)
                for array in arrays:
                    array[np.arange(array.shape[1]) >= ints(*used)[:, None]] = np.nan
        if self.chance(0.4):
            sizes = [self.pick(1, size, size) for size in (batch, self.shape.heads, queries)]
            bias = normal(self.rng, (*sizes, keys), self.pick("float32", output_dtype(q)))
            bias[self.rng.random(bias.shape) < 0.1] = -np.inf
            self.options["bias"] = self._layout(bias > -0.5 if self.chance(0.3) else bias)
        return q, k, v

    def _packed(self):
        if self.chance(0.4):
            self.options["num_splits"] = self.pick(1, 2, 3, 9)
        if self.chance(0.3):
            self.options["max_seqlen_q"] = self.pick(1, max(self.queries))
            self.options["max_seqlen_k"] = self.pick(1, max(self.keys))
        if self.chance(0.3):
            self.options["seqused_k"] = ints(*(keys - keys // 7 for keys in self.keys))
        if self.kind == "packed":
            return self.shape.packed(self.rng, self.queries, self.keys)
        page_size = self.pick(1, 3, 16, 24, 64, 128, 256)
        operands, table = self.shape.paged(self.rng, self.queries, self.keys, page_size)
        self.options["page_table"] = table
        return operands

    def add_masks_and_dropout(self):
        """Only `chunk` works with FP8."""
        (q, k, *_), rng = self.args, self.rng
        is_fp8 = k.dtype == FP8
        if is_fp8 or self.chance(0.3):
            self.options["chunk"] = self.pick(1, 64, 128, *map(int, rng.integers(2, 500, 3)))
        if not is_fp8 and self.chance(0.5):
            self.options |= {"dropout": self.pick(0.1, 0.6), "seed": int(rng.integers(2**63))}
        if not is_fp8 and self.chance(0.5):
            self.options["key_ranges"] = random_ranges(rng, *q.shape[:-2], keys=max(self.keys))
        if not is_fp8 and self.kind == "batched" and self.chance(0.7):
            side = self.options["mask_block"] = self.pick(64, 128)
            sizes = q.shape[0], q.shape[2], -(-q.shape[1] // side), -(-k.shape[1] // side)
            blocks = rng.random([self.pick(1, size, size) for size in sizes]) < 0.6
            self.options["block_mask"] = self._layout(blocks)

    def _layout(self, array, may_copy=True):
        if self.chance(0.6):
            return array
        awkward = (shifted, stepped, lambda values: stepped(values, -3, -1))
        return self.pick(transposed, padded, *awkward * may_copy)(array)

    def __str__(self):
        def brief(value):
            is_array = isinstance(value, np.ndarray)
            return f"{value.dtype}{value.shape}, strides {value.strides}" if is_array else value

        lines = [f"{self.kind} {self.shape}, queries {self.queries}, keys {self.keys}"]
        named = {**dict(zip("qkv", self.args, strict=False)), **self.options}
        return "\n".join(lines + [f"{name}: {brief(value)}" for name, value in named.items()])


def seeds(emulated):
    return [n if n < emulated else pytest.param(n, marks=pytest.mark.gpu) for n in range(DRAWS)]


@pytest.mark.parametrize("seed", seeds(EMULATED_DRAWS))
def test_random_calls(arch, request, seed):
    check_draw(request, seed, Draw(seed, arch))


@pytest.mark.parametrize("seed", seeds(EMULATED_DRAWS // 4))
def test_random_calls_with_masks_and_dropout(arch, request, seed):
    draw = Draw(DRAWS + seed, arch)
    draw.add_masks_and_dropout()
    check_draw(request, seed, draw)


def check_draw(request, seed, draw):
    if seed % 2:
        request.getfixturevalue("eager_splits")
    multiprocessors = draw.pick(None, 1, 3)
    print(f"{draw}\nmultiprocessors: {multiprocessors}")
    with _driver.override(multiprocessors=multiprocessors):
        check(draw.name, *draw.args, **draw.options)
