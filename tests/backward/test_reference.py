"""The reference gradients against central differences of the reference forward pass."""

import pytest

from aot_attention import reference
from checking import ints

_STEP = 1e-6


@pytest.mark.parametrize("packed", [False, True])
def test_against_differences(rng, packed):
    rows = (lambda n: (2 * n,)) if packed else (lambda n: (2, n))
    shapes = {"q": (*rows(7), 4, 5), "k": (*rows(6), 2, 5), "v": (*rows(6), 2, 3), "sinks": (4,)}
    options = {"causal": True, "window": (3, None), "softcap": 2.0, "seqused_k": ints(6, 4)}
    options |= {"alibi_slopes": rng.random(4), "q_scale": -1.3, "k_scale": 0.6, "v_scale": 0.7}
    if packed:
        options |= {"cu_seqlens_q": ints(1, 8, 13), "cu_seqlens_k": ints(0, 6, 11)}
    else:
        shapes["bias"], options["seqused_q"] = (4, 1, 6), ints(7, 5)
    name = "attention_varlen" if packed else "attention"
    forward, backward = getattr(reference, name), getattr(reference, f"{name}_backward")
    arrays = {key: rng.standard_normal(shape) for key, shape in shapes.items()}
    out, lse = forward(**arrays, **options, return_lse=True)
    grad_out, grad_lse = rng.standard_normal(out.shape), rng.standard_normal(lse.shape)
    gradients = backward(grad_out, out=out, lse=lse, grad_lse=grad_lse, **arrays, **options)

    def loss(key, change):
        out, lse = forward(**arrays | {key: arrays[key] + change}, **options, return_lse=True)
        return (out * grad_out).sum() + (lse * grad_lse).sum()

    for key, array in arrays.items():
        direction = rng.standard_normal(array.shape)
        slope = (loss(key, _STEP * direction) - loss(key, -_STEP * direction)) / (2 * _STEP)
        assert (getattr(gradients, key) * direction).sum() == pytest.approx(slope, rel=1e-6), key
