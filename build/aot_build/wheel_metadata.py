"""A scikit-build-core plugin: what the `kernels.cuda` setting makes pip install and a wheel say."""

import sys
import sysconfig
from collections.abc import Mapping
from typing import Any

from .errors import BuildError
from .generations import DEFAULT, Generation, generation

_NEWEST_PYTHON = (3, 14)  # that the pinned CuTe DSL has wheels for


def get_requires_for_dynamic_metadata(settings: Mapping[str, str]) -> list[str]:
    _check_python()
    return _chosen(settings).requirements()


def dynamic_metadata(settings: Mapping[str, str], project: Mapping[str, Any]) -> dict[str, Any]:
    chosen = _chosen(settings)
    needs = f"CUDA {chosen.major}, NVIDIA driver {chosen.driver_release} or newer"
    return {
        "version": settings["version"] + chosen.version_label,
        "description": f"{settings['description']} ({needs})",
    }


def dynamic_wheel(settings: Mapping[str, str]) -> dict[str, bool]:
    """The fields that wheels from one sdist may differ in."""
    return {"description": True}


def _check_python() -> None:
    """Before pip or the compiler fails in its own words."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise SystemExit(
            "error: aot-attention's extension uses the stable ABI, which free-threaded Python "
            "lacks: use a Python with the GIL"
        )
    if sys.version_info[:2] > _NEWEST_PYTHON:
        newest = ".".join(map(str, _NEWEST_PYTHON))
        raise SystemExit(
            f"error: NVIDIA's kernel compiler needs Python {newest} or older. Build the wheel "
            f"with `python{newest} -m pip wheel --no-deps .`, and install it in this Python."
        )


def _chosen(settings: Mapping[str, str]) -> Generation:
    try:
        return generation(settings.get("cuda", DEFAULT))
    except BuildError as error:
        raise SystemExit(f"error: kernels.cuda: {error}") from None
