"""The README's first example. It needs no framework."""

import numpy as np

import aot_attention

host = np.random.default_rng(0).normal(size=(3, 2, 256, 8, 128))  # batch, seqlen, heads, dim
q, k, v = (aot_attention.to_device(x, "bfloat16") for x in host)
out = aot_attention.attention(q, k, v, causal=True)
print(abs(out.numpy() - aot_attention.reference.attention(q, k, v, causal=True)).max())
