"""The build's one error type."""


class BuildError(Exception):
    """A fault in the manifest, a kernel or the toolchain. Its message is all that a user needs."""
