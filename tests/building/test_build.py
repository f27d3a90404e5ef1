"""The build's command line, with the real compilers, on the small kernels in samples/."""

import hashlib

import pytest

from aot_attention._catalog import Catalog

from .projects import BOTH, family, reverse


def test_the_runtime_reads_the_index(built):
    catalog = Catalog(built.output)
    assert (catalog.toolchain["cuda"], catalog.oldest_driver) == ("12.9", 12000)
    assert {"nvidia-cutlass-dsl", "nvidia-cuda-nvrtc-cu12"} < catalog.toolchain.keys()
    ampere, hopper, cpp = catalog.kernels
    assert [kernel.target for kernel in catalog.kernels] == ["sm_80", "sm_90a", "sm_80"]
    assert (hopper.name, hopper.family, hopper.arch) == ("fill-sm_90-offset1", "fill", "sm_90")
    assert hopper.config == dict(arch="sm_90", offset=1.0, shared_kib=0, fault="", warps=4)
    assert list(hopper.parameters) == ["source", "out", "count", "value"]
    assert list(cpp.parameters.values()) == ["tensor_map", "address", "i64", "i32", "f32"]
    assert hopper.waits_for_predecessor and not ampere.waits_for_predecessor
    assert (hopper.threads, cpp.threads) == (128, 64)
    for kernel in catalog.kernels:
        cubin = (built.output / f"{kernel.name}.cubin").read_bytes()
        ptx = (built.output / f"{kernel.name}.ptx").read_text()
        assert hashlib.sha256(cubin).hexdigest() == kernel.sha256
        assert f".entry {kernel.symbol}(" in ptx and f".target {kernel.target}\n" in ptx
        assert kernel.symbol.startswith(kernel.family)  # what a profiler shows
        assert 4 <= kernel.registers <= 32 and kernel.spill_bytes == 0


def test_stand_ins_are_the_same_ptx_assembled_for_hopper(built):
    files, kernels = built.files(), Catalog(built.output / "stand_ins").kernels
    assert [kernel.name for kernel in kernels] == ["fill-sm_80-offset1", "reverse-sm_80-float"]
    for kernel in kernels:
        assert (kernel.arch, kernel.target) == ("sm_80", "sm_90")
        assert not kernel.waits_for_predecessor
        assert files[f"stand_ins/{kernel.name}.ptx"] == files[f"{kernel.name}.ptx"]
        # The low byte of the ELF header's flags is the architecture.
        assert files[f"stand_ins/{kernel.name}.cubin"][48] == 90
        assert files[f"{kernel.name}.cubin"][48] == 80


def test_stale_outputs_go_and_other_files_stay(warm):
    warm.run(BOTH, "--development")
    (warm.output / "mine.cubin").write_text("not the build's")
    warm.run(BOTH, "--only=*float")
    assert set(warm.files()) == {"index.json", "reverse-sm_80-float.cubin", "mine.cubin"}
    assert not (warm.output / "stand_ins").exists()


def test_another_programs_index_is_not_overwritten(project):
    project.output.mkdir()
    (project.output / "index.json").write_text('{"pages": []}')
    assert "is not a kernel index" in project.fail(reverse())
    assert project.files() == {"index.json": b'{"pages": []}'}


def test_a_failure_shows_the_compilers_message_and_leaves_the_output(project):
    project.run(reverse())
    before = project.files()
    message = project.fail(reverse('{element = "double"}, {element = "no_such_type"}'))
    assert message.startswith("reverse-sm_80-no_such_type: ")
    assert 'identifier "no_such_type" is undefined' in message
    assert project.files() == before


def test_a_compilers_message_points_at_the_real_source(project):
    project.edit("mirror.cuh", "index; }", "indx; }")
    assert f"{project.sources / 'mirror.cuh'}(1)" in project.fail(reverse())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("unread", "Never read: spare."),
        ("no_effect", "Read, but to no effect: 1"),
        ("undeclared", "reads the parameter 'missing', which it does not declare"),
        ("no_wait", "waits_for_predecessor=True, but its PTX has no griddepcontrol.wait"),
        ("silent_wait", "waits_for_predecessor=False, but its PTX has a griddepcontrol.wait"),
        ("crash", "the compiler died"),
    ],
)
def test_a_faulty_dsl_kernel_is_named(project, fault, message):
    found = project.fail(family("fill", ["sm_90"], f'{{fault = "{fault}"}}'))
    assert found.startswith(f"fill-sm_90-{fault}: ")
    assert message in found
    assert not project.output.exists()


@pytest.mark.parametrize(("arch", "limit"), [("sm_80", 163), ("sm_90", 227)])
def test_shared_memory_must_fit_to_the_byte(project, arch, limit):
    def tables(dynamic_kib):  # 256 floats are 1 KiB of static shared memory
        return reverse(f'{{element = "float", length = 256, shared_kib = {dynamic_kib}}}', arch)

    project.run(tables(limit - 1))
    assert Catalog(project.output).kernels[0].shared_bytes == (limit - 1) * 1024
    message = project.fail(tables(limit))
    assert message.startswith(f"reverse-{arch}-float-length256-shared_kib{limit}: ")
    assert f"1024 static bytes does not fit the {limit * 1024} of {arch}" in message


def test_spills_are_reported_even_from_the_cache(project):
    tables = reverse('{element = "float", on_stack = true}', "sm_90")
    for _ in range(2):
        assert "spills: reverse-sm_90-float-on_stack: 256 bytes" in project.run(tables)
    assert Catalog(project.output).kernels[0].spill_bytes == 256


def test_cutes_headers_leave_nothing_in_the_cubin(project):
    project.run(reverse('{element = "float", with_cute = true}'))
    assert len(project.files()["reverse-sm_80-float-with_cute.cubin"]) < 5000


def test_a_variable_that_a_kernel_uses_is_kept(project):
    table = "__device__ int used[2] = {1, 2};\n__device__ int unused = 3;\n__device__ inline"
    project.edit("mirror.cuh", "__device__ inline", table)
    project.edit("mirror.cuh", "- 1 -", "- used[index % 2] -")
    project.run(reverse(), "--development", "--no-stand-ins")
    ptx = project.files()["reverse-sm_80-float.ptx"]
    assert b" used[8]" in ptx and b"unused" not in ptx
    assert not (project.output / "stand_ins").exists()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("{}", "kernels.reverse lacks the key 'element'"),
        ('{element = "float", lenght = 32}', "unknown key 'lenght'; did you mean 'length'?"),
        ('{element = "half"}', "element must be one of ['float', 'double', 'no_such_type']"),
        ('{element = "float", length = true}', "length must be an integer, not True"),
        ('{element = "float", on_stack = 1}', "on_stack must be true or false, not 1"),
        ('{element = "float", length = 33}', "kernels.reverse: length must be a multiple of 32"),
        ('{element = "float", length = 2048}', "declares 2048 threads"),
    ],
)
def test_a_wrong_setting_is_named(project, case, message):
    found = project.fail(reverse(case))
    assert found.startswith("reverse-sm_80")
    assert message in found and "Traceback" not in found


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("from typing", "import kernels.sizes\nfrom typing", "reverse.py:4: the cache cannot"),
        ("def declare(config):", "def declare(config)", "reverse.py:18: expected ':'"),
        ("def declare(", "def declared(", "must define a dataclass Config and declare"),
        ('"reverse.cu"', '"absent.cu"', "absent.cu does not exist"),
        ('"f32"', '"f64"', "the parameter scale is 'f64'"),
    ],
)
def test_a_faulty_module_is_named(project, old, new, message):
    project.edit("reverse.py", old, new)
    assert message in project.fail(reverse())
