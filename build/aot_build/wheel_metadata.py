"""A scikit-build-core plugin: what the `kernels.cuda` setting makes pip install and a wheel say."""

from collections.abc import Mapping
from typing import Any

from .errors import BuildError
from .generations import DEFAULT, Generation, generation


def get_requires_for_dynamic_metadata(settings: Mapping[str, str]) -> list[str]:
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


def _chosen(settings: Mapping[str, str]) -> Generation:
    try:
        return generation(settings.get("cuda", DEFAULT))
    except BuildError as error:
        raise SystemExit(f"error: kernels.cuda: {error}") from None
