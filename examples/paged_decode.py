"""A paged decode loop under a CUDA graph, in CuPy. Run: python examples/paged_decode.py

One step rotates the new token's query and key, appends the key and value to the cache, and
attends. It is captured once, and replayed while the requests grow.
"""

from typing import Any

import cupy as cp
import numpy as np

import aot_attention

HEADS, KV_HEADS, DIM = 32, 8, 128
PAGE_SIZE, PAGES_PER_REQUEST = 16, 64
PROMPT_LENGTHS = (900, 7, 130, 48)
STEPS = 40

rng = np.random.default_rng(0)


def normal(*shape: int) -> Any:
    return cp.asarray(rng.standard_normal(shape, np.float32).astype(np.float16))


class Layer:
    """Owns every buffer of a step, because a graph replays the addresses that it captured."""

    def __init__(self, batch: int) -> None:
        pages, positions = batch * PAGES_PER_REQUEST, PAGES_PER_REQUEST * PAGE_SIZE
        self.caches = [cp.empty((pages, PAGE_SIZE, KV_HEADS, DIM), cp.float16) for _ in "kv"]
        self.table = cp.asarray(rng.permutation(pages).astype(np.int32).reshape(batch, -1))
        self.lengths = cp.zeros(batch, cp.int32)
        angles = np.outer(np.arange(positions), 10000.0 ** -np.linspace(0, 1, DIM // 2, False))
        self.cos, self.sin = (cp.asarray(f(angles).astype(np.float32)) for f in (np.cos, np.sin))
        self.q, self.out = (cp.empty((batch, 1, HEADS, DIM), cp.float16) for _ in range(2))
        self.k, self.v = (cp.empty((batch, 1, KV_HEADS, DIM), cp.float16) for _ in "kv")
        self.where = {"cache_seqlens": self.lengths, "page_table": self.table}
        plan = aot_attention.explain(
            aot_attention.attention_with_kvcache, self.q, *self.caches, **self.where, out=self.out
        )
        self.workspace = cp.empty(plan.workspace_bytes, cp.uint8)

    def load_prompts(self, lengths: tuple[int, ...]) -> None:
        """Random keys and values, packed end to end, stand in for those of a model."""
        starts = cp.asarray(np.cumsum([0, *lengths]).astype(np.int32))
        k, v = (normal(sum(lengths), KV_HEADS, DIM) for _ in "kv")
        aot_attention.apply_rotary(k, self.cos, self.sin, cu_seqlens=starts, out=k)
        aot_attention.append_kv(k, v, *self.caches, cu_seqlens=starts, **self.where)
        self.lengths[:] = cp.diff(starts)

    def draw_token(self) -> None:
        for array in (self.q, self.k, self.v):
            array[...] = normal(*array.shape)

    def step(self) -> None:
        for x in (self.q, self.k):
            aot_attention.apply_rotary(x, self.cos, self.sin, offsets=self.lengths, out=x)
        aot_attention.append_kv(self.k, self.v, *self.caches, **self.where)
        self.lengths += 1
        aot_attention.attention_with_kvcache(
            self.q, *self.caches, **self.where, out=self.out, workspace=self.workspace
        )

    def error(self) -> float:
        """Of the last step's output, against the NumPy reference."""
        q, k, v, lengths, table = map(cp.asnumpy, (self.q, *self.caches, self.lengths, self.table))
        expected = aot_attention.reference.attention_with_kvcache(
            q, k, v, cache_seqlens=lengths, page_table=table
        )
        return float(np.abs(cp.asnumpy(self.out) - expected).max())


def main() -> None:
    with cp.cuda.Stream(non_blocking=True) as stream:
        layer = Layer(len(PROMPT_LENGTHS))
        layer.load_prompts(PROMPT_LENGTHS)
        layer.draw_token()
        layer.step()  # once outside the graph, so that CuPy has compiled its own kernel
        stream.begin_capture()
        layer.step()
        graph = stream.end_capture()
        for _ in range(STEPS - 1):
            layer.draw_token()
            graph.launch(stream)
        print("lengths:", *cp.asnumpy(layer.lengths))
        print(f"largest error: {layer.error():.1e}")


if __name__ == "__main__":
    main()
