"""Plans what kernels/common/warmup.py prefetches."""

from ..._plan import Argument
from .builder import PlanBuilder
from .problem import UNBOUNDED, Lengths, Problem


def warmup_arguments(builder: PlanBuilder, problem: Problem, threads: int) -> dict[str, Argument]:
    """For a call against a cache. Each of `threads` can take one head of one key."""
    requests, kv_heads = problem.q.shape[0], problem.k.shape[2]
    keys = 0
    if requests and _reads_first_keys(problem):
        row_bytes = (problem.k.shape[3] + problem.v.shape[3]) * problem.k.item_bytes
        rows = min(threads, builder.heuristics.warm_bytes // row_bytes)
        keys = min(problem.key_capacity, rows // (requests * kv_heads))
    return {"warm_keys": keys, "kv_heads": kv_heads}


def _reads_first_keys(problem: Problem) -> bool:
    """Whether each request sees the start of its own row of the cache, or of the page table."""
    lengths = problem.lengths or Lengths()
    is_moved = lengths.cu_seqlens_k or lengths.cache_batch_idx or lengths.cache_leftpad
    return not (is_moved or problem.mask.left < UNBOUNDED or problem.mask.is_patterned)
