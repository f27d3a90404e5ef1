"""Bugs planted in the PTX of the real kernels, each of which a plain test must catch.

A bug edits instructions by their kind, so it survives a change to the kernel or the compiler.
"""

import re

import numpy as np
import pytest

import aot_attention
from aot_attention import DriverError
from checking import check, normal, run, upload
from ptx_emulator import Deadlock, EmulationError, MemoryFault, Unsupported
from ptx_emulator.parser import parse
from races.calls import CALLS, WITHOUT_ASYNC_PROXY

WRONG_VALUES = "values are wrong"
PROXY_FENCE = re.compile(r"(@%?\w+ )?fence\.proxy\.async[^;]*;")


@pytest.fixture
def qkv():
    """Ragged, with several blocks of keys and more tiles than multiprocessors."""
    rng = np.random.default_rng(0)
    return [normal(rng, (1, length, 2, 128), "bfloat16") for length in (200, 450, 450)]


@pytest.fixture
def kernel(arch, driver, qkv):
    """The variant that the call runs. With no bug, the result is right."""
    [only] = check("attention", *qkv, causal=True).kernels
    return only


@pytest.fixture
def plant(driver, kernel):
    def edit_with(pattern, replacement):
        driver.edit_ptx = lambda ptx: re.sub(pattern, replacement, ptx)

    return edit_with


def fault_of(driver, qkv):
    """The emulator's error, which the caller of the public function sees too."""
    with pytest.raises(DriverError) as public:
        aot_attention.attention(*map(upload, qkv), causal=True)
    with pytest.raises(EmulationError) as caught:
        driver.raise_faults()
    assert str(caught.value)[:40] in str(public.value)
    return caught.value


def assert_names_its_place(fault, opcode, kernel, testbed):
    assert kernel.name in str(fault)
    lines = (testbed.kernels / f"{kernel.name}.ptx").read_text().splitlines()
    named = re.findall(r"block \(\d+, \d+, \d+\), warp \d+, line (\d+): ", str(fault))
    assert any(opcode in lines[int(number) - 1] for number in named), fault


def test_no_mask(plant, qkv):
    plant(r"(selp\.[bf]32.*)0[fx]FF800000", r"\g<1>0f00000000")
    with pytest.raises(AssertionError, match=WRONG_VALUES):
        check("attention", *qkv, causal=True)


def test_a_mask_that_is_off_by_one_key(plant, qkv, kernel, testbed):
    entry = parse((testbed.kernels / f"{kernel.name}.ptx").read_text())[kernel.symbol]
    name = dict(zip(kernel.parameters, entry.variables, strict=False))["window_right"]
    plant(rf"ld\.param\S*\s+(%\w+), \[{name}\];", r"\g<0> add.s32 \1, \1, 1;")
    with pytest.raises(AssertionError, match=WRONG_VALUES):
        check("attention", *qkv, causal=True)


@pytest.mark.parametrize(
    ("arch", "pattern", "replacement"),
    [
        ("sm_90", r"wgmma\.wait_group\S*\s+1;", ""),
        ("sm_90", r"wgmma\.wait_group\S*\s+0;", ""),
        ("sm_90", r"mbarrier\.try_wait\S*\s+([%\w]+),.*", r"mov.pred \1, 1;"),
        ("sm_90", r"griddepcontrol\.wait;", ""),
        ("sm_80", r"cp\.async\.wait_.*", ""),
        ("sm_80", r"bar(rier)?\.sync\s.*", ""),
    ],
    indirect=["arch"],
)
def test_a_missing_wait(plant, qkv, driver, pattern, replacement):
    plant(pattern, replacement)
    with pytest.raises((AssertionError, DriverError)) as caught:
        check("attention", *qkv, causal=True)
    if caught.errisinstance(AssertionError):
        caught.match(WRONG_VALUES)
    else:
        assert type(driver.faults.pop()) in (EmulationError, MemoryFault, Deadlock)


def _moved_by(distance):
    return lambda match: f"{match[1]}+{int(match[2] or 0) + distance}]"


def test_an_overrun_of_the_output(plant, qkv, driver, kernel, testbed):
    plant(r"(st\.global\S*\s+\[%\w+)(?:\+(-?\d+))?\]", _moved_by(16))
    fault = fault_of(driver, qkv)
    assert isinstance(fault, MemoryFault)
    assert f"at offset {qkv[0].nbytes} of" in str(fault)
    assert_names_its_place(fault, "st.global", kernel, testbed)

    with pytest.raises(AssertionError, match="wrote outside an array"):
        run("attention", *qkv, causal=True)  # whose output has guard bytes to land in


def test_an_overrun_of_shared_memory(plant, qkv, driver, kernel, testbed):
    plant(r"(ld(?:\.shared|matrix).*\[%\w+)(?:\+(-?\d+))?\]", _moved_by(kernel.shared_bytes))
    fault = fault_of(driver, qkv)
    assert isinstance(fault, MemoryFault)
    assert "shared memory" in str(fault)
    assert_names_its_place(fault, "ld", kernel, testbed)


@pytest.mark.parametrize(
    ("arch", "pattern", "replacement", "waiting_at"),
    [
        ("sm_90", r".*cp\.async\.bulk\.tensor.*", "", "mbarrier.try_wait"),
        ("sm_90", r".*bar(rier)?\.arrive.*", "", "bar"),
        ("sm_80", r"(bar(?:rier)?\.sync\s+0);", r"\1, 1024;", "bar"),
    ],
    indirect=["arch"],
)
def test_a_deadlock(plant, qkv, driver, kernel, testbed, pattern, replacement, waiting_at):
    plant(pattern, replacement)
    fault = fault_of(driver, qkv)
    assert isinstance(fault, Deadlock)
    assert_names_its_place(fault, waiting_at, kernel, testbed)


@pytest.mark.parametrize("unknown", ["ex3.approx", "ex2.roughly"])
def test_an_unknown_instruction(plant, qkv, driver, kernel, testbed, unknown):
    plant(r"ex2\.approx", unknown)
    fault = fault_of(driver, qkv)
    assert isinstance(fault, Unsupported)
    assert unknown in str(fault)
    assert_names_its_place(fault, "ex2.approx", kernel, testbed)


@pytest.mark.parametrize("seed", [1, 2])
def test_the_order_of_warps_changes_nothing(arch, driver, qkv, seed):
    in_turn = run("attention", *qkv, causal=True)
    driver.warp_order = seed
    np.testing.assert_array_equal(run("attention", *qkv, causal=True).out, in_turn.out)


def _without_fence(index):
    def edit(ptx):
        for fence in list(PROXY_FENCE.finditer(ptx))[index : index + 1]:
            return ptx[: fence.start()] + ptx[fence.end() :]
        return ptx

    return edit


@pytest.mark.parametrize("arch", ["sm_90"], indirect=True)
@pytest.mark.parametrize("name", [name for name in CALLS if not name.endswith("-gathered")])
def test_each_proxy_fence_is_missed(arch, driver, testbed, rng, name):
    """One at a time, which also shows that no kernel pays for a fence that it does not need."""
    names = [each for each in (name, f"{name}-gathered") if each in CALLS]
    calls = [CALLS[each](rng, size=1).bound() for each in names]
    for call in calls:
        call()
    texts = {(testbed.kernels / f"{launch.name}.ptx").read_text() for launch in driver.launches}
    fenced = [found for text in texts if (found := PROXY_FENCE.findall(text))]
    if name in WITHOUT_ASYNC_PROXY:
        assert not fenced
        return
    [fences] = fenced
    for index in range(len(fences)):
        driver.edit_ptx = _without_fence(index)
        with pytest.raises(DriverError):
            for call in calls:
                call()
        with pytest.raises(EmulationError, match=r"no fence\.proxy\.async .*\n.*: (wgmma|cp\.)"):
            driver.raise_faults()
