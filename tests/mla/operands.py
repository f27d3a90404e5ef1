"""Host arguments for mla_decode, with NaN in every slot that is not in use."""

from typing import NamedTuple

import numpy as np

from checking import FP8, Prepared, check, ints, paged
from device_views import poisoned
from model_like import GAUSSIAN

LATENT, WIDTH = 512, 576
SCALE = 192**-0.5


def halves(joint, latent=LATENT):
    return joint[..., :latent], joint[..., latent:] if joint.shape[-1] > latent else None


def deepseek_rows(latent, scales, rope):
    """The same values as three views of one buffer, whose rows have 656 bytes."""
    buffer = np.zeros((*latent.shape[:2], 656), np.uint8)
    views = np.split(buffer, (512, 528), axis=-1)
    views = [view.view(t) for view, t in zip(views, (FP8, "float32", rope.dtype), strict=True)]
    for view, values in zip(views, (latent, scales, rope), strict=True):
        view[...] = values
    return views


class Batch(NamedTuple):
    """Its arrays hold the latent and the rotary part side by side."""

    q: np.ndarray
    keys: list[np.ndarray]  # of each request
    latent: int = LATENT

    @staticmethod
    def random(rng, lengths, heads=16, tokens=1, dtype="bfloat16", data=GAUSSIAN, widths=(512, 64)):
        q = data.queries(rng, (len(lengths), tokens, heads, sum(widths)), dtype)
        keys = [data.keys(rng, (length, 1, sum(widths)), dtype)[:, 0] for length in lengths]
        return Batch(q, keys, widths[0])

    def call(self, *, page_size=None, capacity=None, separate=False, **options):
        """The positional and keyword arguments."""
        lengths = [len(keys) for keys in self.keys]
        options = {"scale": SCALE, "cache_seqlens": ints(*lengths), **options}
        if page_size:
            cache, table = paged(np.random.default_rng(1), [self.keys], page_size)
            options.setdefault("page_table", table)
        else:
            shape = (len(lengths), capacity or max(lengths), self.q.shape[3])
            cache = poisoned(shape, self.keys[0].dtype if self.keys else self.q.dtype)
            for slots, keys in zip(cache, self.keys, strict=True):
                slots[: len(keys)] = keys
        arrays = (*halves(self.q, self.latent), *halves(cache, self.latent))
        return [x.copy() if separate and x is not None else x for x in arrays], options

    def check(self, **settings):
        arrays, options = self.call(**settings)
        return check("mla_decode", *arrays, **options)

    def prepare(self, **settings):
        arrays, options = self.call(**settings)
        return Prepared("mla_decode", *arrays, **options)
