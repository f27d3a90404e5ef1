"""One variant's way through the cache: its description, its cubin and its stand-in."""

import os
import posixpath
import re
import warnings
from dataclasses import dataclass, replace
from typing import Any

from . import checks
from .cache import Cache, code_digest, make_key
from .configuration import Description, describe, make_config
from .cpp_compiler import compile_cpp
from .cubin import read_cubin
from .declaration import Parameters
from .errors import BuildError
from .generations import check_dsl_compiler
from .output import BuiltKernel
from .sources import Sources
from .toolchain import Toolchain
from .variant import Variant

STAND_IN_TARGET = "sm_90"


@dataclass(frozen=True)
class Workspace:
    sources: Sources
    cache: Cache
    toolchain: Toolchain


def isolate_compilers() -> None:
    """A cubin must depend on its cache key alone: not on the DSL's variables, nor on a GPU."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # both compilers call cuInit where there is a driver
    for name in [name for name in os.environ if name.startswith("CUTE_DSL_")]:
        del os.environ[name]


class Compilation:
    """A variant and its cache key. A kernel module is imported only if the cache lacks it."""

    def __init__(self, variant: Variant, workspace: Workspace) -> None:
        self.variant = variant
        self.workspace = workspace
        self.symbol = re.sub(r"\W", "_", variant.name)
        sources, toolchain = workspace.sources, workspace.toolchain
        module = (variant.source, sources.digests(variant.source))
        self.description = self._describe(module)
        declaration = self.description.declaration
        checks.check_shared_memory(variant.arch, declaration.shared_bytes)
        self.cpp_source: str | None = None
        if declaration.cpp is None:
            self.versions = toolchain.dsl_versions()
            code = code_digest("dsl_compiler", "declaration")
            inputs: object = (module, sorted(self.description.config.items()))
        else:
            folder = posixpath.dirname(variant.source)
            self.cpp_source = posixpath.normpath(posixpath.join(folder, declaration.cpp))
            self.versions = toolchain.cpp_versions()
            code = code_digest("cpp_compiler", "toolchain")
            inputs = (sources.digests(self.cpp_source), declaration.constants)
        interface = (declaration.parameters, declaration.threads, declaration.min_blocks)
        self.key = make_key(inputs, interface, self.symbol, variant.target, self.versions, code)

    def prepare(self) -> None:
        """Imports what `compile` needs, once, for every worker to inherit."""
        if self.cpp_source is None:
            from . import dsl_compiler  # noqa: F401

            check_dsl_compiler(self.workspace.toolchain)
            self.workspace.sources.load(self.variant.source)

    def compile(self) -> None:
        sources, toolchain = self.workspace.sources, self.workspace.toolchain
        declaration, target = self.description.declaration, self.variant.target
        unread: list[str] = []
        if self.cpp_source is None:
            cubin, ptx, unread = self._compile_dsl()
        else:
            path = sources.root / self.cpp_source
            cubin, ptx = compile_cpp(
                path, sources.root, declaration, self.symbol, toolchain, target
            )
        facts = read_cubin(cubin)
        if facts.cuda != toolchain.cuda:
            raise BuildError(
                f"CUDA {facts.cuda} assembled it, but this build is for CUDA {toolchain.cuda}: "
                "install the toolchain that pyproject.toml pins in an environment of its own"
            )
        checks.check_parameters(declaration, facts, unread)
        self.workspace.cache.put(self.key, {"cubin": cubin, "ptx": ptx.encode()})

    def result(self) -> BuiltKernel | None:
        """The checked kernel, if the cache has it."""
        entry = self.workspace.cache.get(self.key)
        if entry is None:
            return None
        cubin, ptx, declaration = (
            entry["cubin"],
            entry["ptx"].decode(),
            self.description.declaration,
        )
        facts = read_cubin(cubin)
        checks.check_shared_memory(
            self.variant.arch, declaration.shared_bytes, facts.static_shared_bytes
        )
        checks.check_dependent_launch(declaration, ptx)
        return BuiltKernel(self.variant, self.description, self.variant.target, cubin, ptx, facts)

    def _compile_dsl(self) -> tuple[bytes, str, list[str]]:
        """Also names the parameters that the kernel never read, which the DSL drops."""
        from .dsl_compiler import compile_dsl

        variant, declaration = self.variant, self.description.declaration
        module = self.workspace.sources.load(variant.source)
        unread = dict(declaration.parameters)

        class Watched(Parameters):
            def __getattribute__(self, name: str) -> Any:
                unread.pop(name, None)
                return super().__getattribute__(name)

        def run(config: Any, parameters: Parameters) -> None:
            module.run(config, Watched(vars(parameters)))

        # The warning is about the DSL's own launcher, which is never used.
        warnings.filterwarnings("ignore", "Skip auto `preferred_smem_carveout`")
        config = make_config(variant, self.workspace.sources)
        cubin, ptx = compile_dsl(run, config, declaration, variant.target, self.symbol)
        return cubin, ptx, list(unread)

    def _describe(self, module: object) -> Description:
        variant, cache = self.variant, self.workspace.cache
        code = code_digest("configuration", "declaration")
        key = make_key(module, variant.arch, sorted(variant.settings.items()), code)
        if entry := cache.get(key):
            return Description.from_json(entry["description"])
        description = describe(variant, self.workspace.sources)
        cache.put(key, {"description": description.to_json()})
        return description


class Reassembly:
    """An sm_80 kernel's very PTX, assembled for another card."""

    def __init__(self, original: BuiltKernel, workspace: Workspace, target: str) -> None:
        self.variant = original.variant
        self.original = original
        self.workspace = workspace
        self.target = target
        versions = workspace.toolchain.assembler_versions()
        self.key = make_key(original.ptx, target, versions, code_digest("toolchain"))

    def prepare(self) -> None:
        """The assembler is a program of its own, so there is nothing to import."""

    def compile(self) -> None:
        cubin = self.workspace.toolchain.assemble(self.original.ptx, self.target)
        self.workspace.cache.put(self.key, {"cubin": cubin})

    def result(self) -> BuiltKernel | None:
        entry = self.workspace.cache.get(self.key)
        if entry is None:
            return None
        cubin = entry["cubin"]
        return replace(self.original, target=self.target, cubin=cubin, facts=read_cubin(cubin))


class StandIn(Reassembly):
    """Lets an H100 test and time an sm_80 kernel."""

    def __init__(self, original: BuiltKernel, workspace: Workspace) -> None:
        super().__init__(original, workspace, STAND_IN_TARGET)
