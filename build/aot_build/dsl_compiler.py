"""Compiles a CuTe DSL kernel to a bare cubin. The only user of `cutlass.experimental`."""

import tempfile
import warnings
from collections.abc import Callable
from typing import Any

from cutlass import BFloat16, Constexpr, Float32, GridConstant, Int32, Int64, cute
from cutlass.experimental.cuda import TensorMap, TensorMapSwizzle, create_tensor_map_tiled

from .declaration import Declaration, Parameters

_SCALAR_TYPES = {"address": Int64, "i64": Int64, "i32": Int32, "f32": Float32}


def compile_dsl(
    run: Callable[[Any, Parameters], None],
    config: Any,
    declaration: Declaration,
    target: str,
    symbol: str = "kernel",
) -> tuple[bytes, str]:
    """The cubin and the PTX that it was assembled from. The entry's name starts with `symbol`."""
    kinds = declaration.parameters
    map_names = [name for name, kind in kinds.items() if kind == "tensor_map"]
    scalar_names = [name for name, kind in kinds.items() if kind != "tensor_map"]

    def body(maps: tuple[Any, ...], scalars: tuple[Any, ...]) -> None:
        values = zip(map_names + scalar_names, maps + scalars, strict=True)
        run(config, Parameters(dict(values)))

    def launch(sources: tuple[Any, ...], scalars: tuple[Any, ...], grid: tuple[Any, ...]) -> None:
        maps = tuple(_any_tensor_map(source) for source in sources)
        _entry(body, maps, scalars).launch(
            grid=grid,
            block=(declaration.threads, 1, 1),
            smem=declaration.shared_bytes,
            min_blocks_per_mp=declaration.min_blocks,
        )

    # The compiler merges parameters that are traced with one value and folds constant grids, so
    # each parameter and grid dimension gets a run-time value of its own.
    sources = tuple(Int64(0) for _ in map_names)
    scalars = tuple(_SCALAR_TYPES[kinds[name]](0) for name in scalar_names)
    grid = (Int32(0), Int32(0), Int32(0))
    _entry.set_name_prefix(symbol, remove_cutlass_symbol=True, keep_mangled_name=False)
    with tempfile.TemporaryDirectory() as dump, warnings.catch_warnings():
        # The DSL warns of an empty tuple: a kernel with no tensor maps.
        warnings.filterwarnings("ignore", "Argument (sources|maps) .* cannot be converted")
        options = f"--gpu-arch {target} --keep-cubin --keep-ptx --dump-dir {dump}"
        compiled = cute.compile(_trace, launch, sources, scalars, grid, options=options)
        return compiled.__cubin__, compiled.__ptx__


def _any_tensor_map(address: Int64) -> TensorMap:
    """Only its type reaches the kernel: the launcher encodes the real one."""
    size = Int32(address)
    return create_tensor_map_tiled(
        address, BFloat16, [size, size], [address], [64, 8], swizzle=TensorMapSwizzle.s128b
    )


@cute.kernel
def _entry(
    body: Constexpr, maps: tuple[GridConstant[TensorMap], ...], scalars: tuple[Any, ...]
) -> None:
    body(maps, scalars)


@cute.jit
def _trace(
    launch: Constexpr, sources: tuple[Any, ...], scalars: tuple[Any, ...], grid: tuple[Any, ...]
) -> None:
    launch(sources, scalars, grid)
