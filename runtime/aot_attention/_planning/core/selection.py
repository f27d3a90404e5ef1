"""Chooses a kernel variant: the one place that matches what a call needs with what a build has.

A variant's `config` holds its settings from the manifest and the facts that its `declare()` adds.
A `Need` is met by the variants that have its settings and features, hold its head dims and fit the
GPU. Of those, the candidates are the ones with least to spare, and tuned costs decide among them.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..._catalog import Kernel, Setting
from ..._errors import Unsupported
from ..._plan import Device, Load
from .problem import Problem


class Feature(NamedTuple):
    """Something that only some variants can do. They declare it as a boolean of the same name."""

    words: str  # for errors
    is_needed: Callable[[Problem], bool]
    default: bool = False  # for a variant that does not declare it
    slows: bool = False  # whether calls that do not need it should avoid variants that have it


FEATURES = {
    "modifiers": Feature("softcap, ALiBi or a bias", lambda p: p.scores.modified, slows=True),
    "patterns": Feature("key_ranges or a block_mask", lambda p: p.mask.has_arrays, slows=True),
    "dropout": Feature("dropout", lambda p: p.dropout is not None, slows=True),
    "fp8_cache": Feature("FP8 keys under 16-bit queries", lambda p: p.k.dtype != p.q.dtype),
    "plain_cache": Feature("keys of the queries' dtype", lambda p: p.k.dtype == p.q.dtype, True),
}


class Need(NamedTuple):
    families: tuple[str, ...]  # any of them will do; among equals, the earlier is taken
    settings: tuple[tuple[str, Setting], ...] = ()  # that a variant must have exactly
    dims: tuple[tuple[str, int], ...] = ()  # that it must hold, if it has such a setting
    features: tuple[str, ...] = ()


def candidates_for(device: Device, problem: Problem, *families: str) -> Sequence[Kernel]:
    """The variants of these families that serve an attention problem equally well."""
    need = _need_of(problem, families)
    if problem.is_invariant:
        # A token's bits depend on where the blocks of keys begin, and must not depend on paging.
        unpaged = need._replace(features=_features_of(problem._replace(page_table=None)))
        tile_keys = candidates(device, unpaged)[0].size("tile_keys")
        need = need._replace(settings=(*need.settings, ("tile_keys", tile_keys)))
    return candidates(device, need)


def any_with(device: Device, problem: Problem, family: str, **settings: Setting) -> Kernel | None:
    """The first candidate among the variants with these settings, if the build has one."""
    need = _need_of(problem, (family,))
    need = need._replace(settings=(*need.settings, *settings.items()))
    return next(iter(_closest(device, need)), None)


def candidates(device: Device, need: Need) -> Sequence[Kernel]:
    """The variants that meet the need with least to spare, in the manifest's order."""
    if not (kernels := _closest(device, need)):
        raise Unsupported(_refusal(device, need, _built(device, need)))
    return kernels


def cheapest(kernels: Sequence[Kernel], load: Callable[[Kernel], Load] | None) -> Kernel:
    """The candidate whose costs predict the least time. Without a load or costs, the first."""
    if len(kernels) == 1 or load is None or not kernels[0].costs:
        return kernels[0]
    tuned = (kernel for kernel in kernels if kernel.costs)
    return min(tuned, key=lambda kernel: load(kernel).nanoseconds(kernel.costs))


def _need_of(problem: Problem, families: tuple[str, ...]) -> Need:
    dims = (("head_dim", problem.q.shape[3]), ("value_dim", problem.v.shape[3]))
    return Need(families, (("dtype", problem.q.dtype),), dims, _features_of(problem))


def _built(device: Device, need: Need) -> list[Kernel]:
    return [k for family in need.families for k in device.catalog.family(family, device.arch)]


@lru_cache(maxsize=4096)
def _closest(device: Device, need: Need) -> Sequence[Kernel]:
    able = [kernel for kernel in _built(device, need) if not _shortfalls(device, need, kernel)]
    least = min((_spare(need, kernel) for kernel in able), default=None)
    return tuple(kernel for kernel in able if _spare(need, kernel) == least)


def _features_of(problem: Problem) -> tuple[str, ...]:
    return tuple([name for name, feature in FEATURES.items() if feature.is_needed(problem)])


def _has(kernel: Kernel, feature: str) -> bool:
    return bool(kernel.config.get(feature, FEATURES[feature].default))


def _spare(need: Need, kernel: Kernel) -> tuple[int, int]:
    """How far a variant's head dims are from the need's, and how many features slow it down."""
    columns = sum(abs(int(kernel.config.get(name, size)) - size) for name, size in need.dims)
    return columns, sum(feature.slows and _has(kernel, name) for name, feature in FEATURES.items())


def _shortfalls(device: Device, need: Need, kernel: Kernel) -> list[str]:
    """Each reason why a variant cannot serve, worded to follow its name."""
    config = kernel.config
    reasons = [f"has {n} = {config.get(n)}" for n, value in need.settings if config.get(n) != value]
    reasons += [
        f"has {n} = {config[n]}" for n, size in need.dims if int(config.get(n, size)) < size
    ]
    reasons += [f"does not take {FEATURES[n].words}" for n in need.features if not _has(kernel, n)]
    if kernel.shared_bytes > device.shared_bytes:
        reasons.append(
            f"needs {kernel.shared_bytes} bytes of shared memory, of {device.shared_bytes}"
        )
    return reasons


def _refusal(device: Device, need: Need, built: Sequence[Kernel]) -> str:
    families = " or ".join(dict.fromkeys([kernel.family for kernel in built] or need.families))
    wanted = [f"{name} = {value}" for name, value in (*need.settings, *need.dims)]
    wanted += [FEATURES[name].words for name in need.features if not FEATURES[name].default]
    text = f"this build has no {families} kernel for {device.name} ({device.arch})"
    text += f" with {', '.join(wanted)}." if wanted else "."
    if built:
        fitting = [k for k in built if k.shared_bytes <= device.shared_bytes] or built
        nearest = min(fitting, key=lambda k: (len(_shortfalls(device, need, k)), _spare(need, k)))
        reasons = " and ".join(_shortfalls(device, need, nearest))
        text += f" The nearest is {nearest.name}, which {reasons}."
    dtype = dict(need.settings).get("dtype")
    dtypes = dict.fromkeys(str(kernel.config.get("dtype")) for kernel in built)
    if built and dtype and dtype not in dtypes:
        return f"{text} Cast the queries to {' or '.join(dtypes)}, which it has kernels for."
    return f"{text} Change the call, or add the variant to the manifest and build again."
