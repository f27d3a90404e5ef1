"""The arguments with which a kernel loads queries and keys: by cp.async, or by TMA."""

import math

from ..._catalog import Kernel
from ..._plan import Argument, TensorMap
from ..core.arguments import strided
from ..core.builder import PlanBuilder
from ..core.view import View
from .problem import LatentProblem


def gather_arguments(problem: LatentProblem) -> dict[str, Argument]:
    cache = problem.cache
    arguments = {
        **strided("q_latent", problem.q_latent, "batch", "row", "head"),
        **strided("q_rope", problem.q_rope, "batch", "row", "head"),
        **strided("latent_cache", _in_bytes(cache.latent), "page", "row"),
        **strided("rope_cache", cache.rope and _in_bytes(cache.rope), "page", "row"),
        **strided("group_scales", cache.group_scales, "page", "row", "group"),
        "latent_bytes": cache.latent.item_bytes,
        "is_sparse": int(problem.is_sparse),
    }
    for name, factor in (("latent", cache.latent_scale), ("rope", cache.rope_scale)):
        arguments[f"{name}_scale"] = factor.number
        arguments[f"{name}_scales"] = factor.array.address if factor.array else 0
    return arguments


def _in_bytes(view: View) -> View:
    return view._replace(strides=tuple(stride * view.item_bytes for stride in view.strides))


def key_run(problem: LatentProblem, kernel: Kernel) -> int:
    """The keys in a TMA box, which lie in one page."""
    most = kernel.size("most_run")
    return most if problem.page_table is None else math.gcd(most, problem.cache.latent.shape[1])


def map_arguments(
    builder: PlanBuilder, problem: LatentProblem, kernel: Kernel, rows: int
) -> dict[str, Argument]:
    """A request has up to `rows` rows. With no rotary part, its maps are never used."""
    query_run, span = kernel.size("most_run"), kernel.size("span")
    queries = [problem.q_latent, problem.q_rope or problem.q_latent]
    if all(map(_has_even_rows, queries)):
        queries = [_as_one_token(view) for view in queries]
        steps = rows if problem.cu_seqlens_q is None else problem.out.shape[2]
        query_run = max(math.gcd(query_run, steps), builder.heuristics.mla_least_box_rows)
    else:
        query_run = math.gcd(query_run, problem.out.shape[2])
    caches = [problem.cache.latent, problem.cache.rope or problem.cache.latent]
    if not problem.capacity:  # Nothing is read, but a map needs an array.
        caches = [q._replace(shape=(1, 1, q.shape[3]), strides=(0, 0, 1)) for q in queries]
    run = key_run(problem, kernel)
    return {
        "q_latent_map": _row_map(queries[0], query_run, span),
        "q_rope_map": _row_map(queries[1], query_run, span),
        "latent_map": _row_map(caches[0], run, span),
        "rope_map": _row_map(caches[1], run, span),
        "query_heads": queries[0].shape[2],
        "query_run": query_run,
        "key_run": run,
    }


def _has_even_rows(queries: View) -> bool:
    """Whether one stride leads from each row to the next, across tokens too."""
    _, tokens, heads, _ = queries.shape
    return 1 in (tokens, heads) or queries.strides[1] == heads * queries.strides[2]


def _as_one_token(queries: View) -> View:
    batch, tokens, heads, width = queries.shape
    strides = (queries.strides[0], 0, queries.strides[1 if heads == 1 else 2], 1)
    return queries._replace(shape=(batch, 1, tokens * heads, width), strides=strides)


def _row_map(view: View, box_rows: int, span: int) -> TensorMap:
    """Its boxes run along the last axis but one."""
    size = view.item_bytes
    return TensorMap(
        view.address,
        size,
        dims=view.shape[::-1],
        strides=tuple(stride * size for stride in view.strides[-2::-1]),
        box=(span // size, box_rows, 1, 1)[: len(view.shape)],
        swizzle=span,
    )
