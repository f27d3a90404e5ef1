"""Values for the parameters that kernels share. kernels/common/parameters.py explains them."""

from functools import cache

from ..._plan import Argument, Scalar
from .dropout import LEVELS, drop_threshold
from .items import DTYPE_CODES
from .problem import UNBOUNDED, Dropout, Mask, Problem, Scores
from .view import View

_BIAS_KINDS = {"bool": 1, "float16": 2, "bfloat16": 2, "float32": 4}
_NO_CHUNKS: dict[str, Argument] = {"chunk": UNBOUNDED, "chunk_multiplier": 0, "chunk_shift": 0}


@cache
def _strided_names(name: str, axes: tuple[str, ...]) -> tuple[str, ...]:
    return (name, *(f"{name}_{axis}_stride" for axis in axes))


def strided(name: str, view: View | None, *axes: str) -> dict[str, Argument]:
    """An array's address and the strides of its leading axes. An absent array is all zeros."""
    names = _strided_names(name, axes)
    if view is None:
        return dict.fromkeys(names, 0)
    values: tuple[Argument, ...] = (view.address, *view.strides)
    return dict(zip(names, values))  # noqa: B905 (this is hot, and a keyword slows the call)


def any_float(name: str, view: View | None, *axes: str) -> dict[str, Argument]:
    """`strided`, with the code of the array's dtype."""
    return {**strided(name, view, *axes), f"{name}_dtype": DTYPE_CODES[view.dtype] if view else 0}


_NO_FACTORS = {
    key: value
    for name in "qkv"
    for key, value in {
        f"{name}_scale": 1.0,
        **strided(f"{name}_scales", None, "batch", "head"),
    }.items()
}


def scale_arguments(scores: Scores) -> dict[str, Argument]:
    arguments = {"scale": scores.scale, **any_float("sinks", scores.sinks, "head"), **_NO_FACTORS}
    for name, factor in (("q", scores.q_scale), ("k", scores.k_scale), ("v", scores.v_scale)):
        if isinstance(factor.number, Scalar):
            arguments[f"{name}_scale"] = factor.number
        if factor.array is not None:
            arguments |= strided(f"{name}_scales", factor.array, "batch", "head")
    return arguments


def modifier_arguments(scores: Scores) -> dict[str, Argument]:
    return {
        "softcap": 0.0 if scores.softcap is None else scores.softcap,
        **any_float("alibi_slopes", scores.alibi_slopes, "batch", "head"),
        **strided("bias", scores.bias, "batch", "head", "row", "key"),
        "bias_bytes": 0 if scores.bias is None else _BIAS_KINDS[scores.bias.dtype],
    }


def mask_arguments(problem: Problem) -> dict[str, Argument]:
    mask = problem.mask
    return {
        "window_left": mask.left,
        "window_right": mask.right,
        "bottom_right": int(mask.bottom_right),
        **(_chunk_arguments(mask.chunk) if mask.chunk else _NO_CHUNKS),
    }


def _chunk_arguments(chunk: int) -> dict[str, Argument]:
    return {"chunk": chunk, **divisor_arguments("chunk", chunk)}


def divisor_arguments(name: str, divisor: int) -> dict[str, Argument]:
    """n // divisor is (2 * n * multiplier) >> (32 + shift), for n under 2^31.

    The multiplier lies from 2^31 to 2^32, and is passed as a signed word.
    """
    shift = (divisor - 1).bit_length()
    multiplier = -(-(2 ** (31 + shift)) // divisor)
    return {f"{name}_multiplier": multiplier - 2**32, f"{name}_shift": shift}


def pattern_arguments(mask: Mask) -> dict[str, Argument]:
    return {
        **strided("key_ranges", mask.key_ranges, "batch", "row", "side"),
        **strided("block_mask", mask.block_mask, "batch", "head", "row", "key"),
        "mask_block": mask.mask_block,
    }


def dropout_arguments(dropout: Dropout | None) -> dict[str, Argument]:
    rate, seed, words = dropout or Dropout(0.0)
    threshold = drop_threshold(rate)
    return {
        "drop_threshold": threshold,
        "keep_scale": LEVELS / (LEVELS - threshold),
        "seed": seed,
        **strided("seed_words", words, "word"),
    }


def paging_arguments(page_table: View | None, cache: View) -> dict[str, Argument]:
    page_size = max(cache.shape[1], 1)
    return {
        **strided("page_table", page_table, "batch", "page"),
        "page_size": page_size,
        "pages": cache.shape[0],
        **divisor_arguments("page", page_size),
    }


def output_arguments(problem: Problem) -> dict[str, Argument]:
    return {
        **strided("out", problem.out, "batch", "row", "head"),
        **strided("lse", problem.lse, "batch", "head", "row"),
        "out_dim": problem.out.shape[3],
    }
