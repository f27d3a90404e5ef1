"""Seeded random combinations of every option."""

import numpy as np
import pytest

from aot_attention._launch import driver as _driver
from checking import guarded, ints, normal
from device_views import padded, shifted, stepped, transposed
from forward.operands import Heads, factors, slopes
from model_like import GROUPS, ModelLike

from .gradients import check

EMULATED_DRAWS, DRAWS = 24, 150
# With a sink at 12 among 17 keys, the rounding of the saved output adds up in one element of dK,
# to 1.3 times the allowance. Float64 arithmetic on that output is as far off (docs/backward.md).
BEYOND_THE_RULE = {71}


class Draw:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.shape = self._heads()._replace(data=ModelLike.for_seed(seed))
        batch = self.pick(1, 2, 3)
        self.queries = [self._length(min(500 // self.shape.heads, 280)) for _ in range(batch)]
        self.keys = [self._length(300) for _ in range(batch)]
        # Enough values that the baseline's largest error is no matter of luck.
        self.queries[0], self.keys[0] = self.queries[0] + 16, self.keys[0] + 16
        self.options = self._scores(batch)
        q, k, v, *starts = self._batched() if seed % 3 else self._packed()
        grad_out = normal(rng, (*q.shape[:-1], v.shape[-1]), q.dtype)
        grad_out[np.isnan(q[..., 0])] = np.nan
        if self.chance(0.4):
            grad_lse = normal(rng, q.shape[:-1], "float32").swapaxes(-1, -2)
            self.options["grad_lse"] = grad_lse
        if seed % 2 == 0:
            self.options |= self._extras(np.random.default_rng([seed, 1]), q, k, bool(starts))
        self.args = (*map(self._layout, (q, k, v)), *starts)
        self.options |= {"grad_out": self._layout(grad_out), "layout": self._layout}
        for name, array in zip("qkv", (q, k, v), strict=True):
            self.options[f"grad_{name}"] = self._layout(guarded(array.shape, array.dtype))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def _heads(self):
        rng = self.rng
        dim, other = (self.pick(64, 128, 128, 192, 256, *rng.integers(1, 200, 2)) for _ in range(2))
        kv_heads, group = self.pick(1, 1, 2), self.pick(*GROUPS)
        widths = int(dim), int(self.pick(dim, dim, other))
        return Heads(kv_heads * group, kv_heads, *widths, self.pick("float16", "bfloat16"))

    def _length(self, most):
        return self.pick(0, 1, *map(int, self.rng.integers(2, most, 6)))

    def _scores(self, batch):
        rng, (heads, kv_heads, *_) = self.rng, self.shape
        sides = (None, 0, 1, *map(int, rng.integers(2, 200, 3)))
        choices = {  # each one's probability, and its value
            "deterministic": (0.5, True),
            "causal": (0.5, True),
            "align": (0.3, "top_left"),
            "window": (0.4, (self.pick(None, *sides[2:]), self.pick(*sides))),
            "scale": (0.3, self.pick(0.0, -0.07, 0.02, 0.2)),
            "softcap": (0.2, self.pick(1.0, 30.0)),
            "alibi_slopes": (0.2, slopes(rng, *self.pick((heads,), (batch, heads)))),
            "sinks": (0.3, normal(rng, heads, "float32")),
        }
        for name in ("q_scale", "k_scale", "v_scale"):
            choices[name] = (0.15, self.pick(-1.3, factors(rng, batch, kv_heads)))
        return {name: value for name, (odds, value) in choices.items() if self.chance(odds)}

    def _extras(self, rng, q, k, is_packed):
        """They have their own generator, so that a seed's other draws do not depend on them."""
        starts = np.sort(rng.integers(-20, max(self.keys), q.shape[:-2], np.int32))
        widths = rng.integers(-5, 200, starts.shape, np.int32)
        choices = {
            "chunk": {"chunk": int(rng.integers(20, 200))},
            "ranges": {"key_ranges": np.stack([starts, starts + widths], -1)},
            "dropout": {"dropout": float(rng.uniform(0.05, 0.6)), "seed": int(rng.integers(2**63))},
        }
        if not is_packed:
            side = int(rng.choice([64, 128]))
            outer = [rng.choice([1, size]) for size in (q.shape[0], q.shape[2])]
            blocks = rng.random((*outer, *(-(-x.shape[1] // side) for x in (q, k)))) < 0.7
            choices["blocks"] = {"block_mask": blocks, "mask_block": side}
        taken = [options for options in choices.values() if rng.random() < 0.45]
        return {name: value for options in taken for name, value in options.items()}

    def _batched(self):
        queries, keys, batch = max(self.queries), max(self.keys), len(self.keys)
        q, k, v = self.shape.batched(self.rng, queries, keys, batch)
        for name, used, arrays in (("q", self.queries, [q]), ("k", self.keys, [k, v])):
            if self.chance(0.4):
                self.options[f"seqused_{name}"] = ints(*used)
                for array in arrays:
                    array[np.arange(array.shape[1]) >= ints(*used)[:, None]] = np.nan
        if self.chance(0.5):
            sizes = [self.pick(1, size) for size in (batch, self.shape.heads, queries)]
            bias = normal(self.rng, (*sizes, keys), self.pick("float32", q.dtype))
            bias[self.rng.random(bias.shape) < 0.1] = -np.inf
            self.options["bias"] = self._layout(bias > -0.5 if self.chance(0.3) else bias)
        return q, k, v

    def _packed(self):
        if self.chance(0.3):
            self.options["seqused_k"] = ints(*(keys - keys // 7 for keys in self.keys))
        return self.shape.packed(self.rng, self.queries, self.keys)

    def _layout(self, array):
        if self.chance(0.7) or array.ndim < 3:
            return array
        return self.pick(transposed, padded, shifted, stepped, lambda x: stepped(x, -3, -1))(array)

    def __str__(self):
        described = {name: getattr(value, "shape", value) for name, value in self.options.items()}
        return f"{self.shape}, queries {self.queries}, keys {self.keys}, {described}"


@pytest.mark.parametrize(
    "seed",
    [
        seed if seed < EMULATED_DRAWS else pytest.param(seed, marks=pytest.mark.gpu)
        for seed in range(DRAWS)
    ],
)
def test_random_calls(arch, seed, request):
    if seed in BEYOND_THE_RULE:
        reason = "the gradients carry the rounding of the 16-bit output"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    draw = Draw(seed)
    multiprocessors = draw.pick(None, 1, 3)
    print(f"{draw}, multiprocessors: {multiprocessors}")
    with _driver.override(multiprocessors=multiprocessors):
        check(*draw.args, **draw.options)
