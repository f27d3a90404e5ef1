from forward.conftest import rng, torch  # noqa: F401
