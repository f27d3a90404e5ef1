"""Arrays at the very edge of mapped memory, where a read of one byte too many faults.

TMA's reads for rows that it fills with zeros are invisible to compute-sanitizer.
"""

from types import SimpleNamespace

import pytest

import aot_attention

pytestmark = pytest.mark.gpu
_SIZE = 2**21


@pytest.fixture
def island(torch):
    """A bfloat16 tensor with nothing mapped on either side."""
    from cuda.bindings import driver as cuda

    def call(function, *arguments):
        status, *values = function(*arguments)
        assert status == cuda.CUresult.CUDA_SUCCESS
        return values[0] if values else None

    torch.zeros(1, device="cuda")  # makes the context current
    kind, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
    kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (kind.location, access.location):
        location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = torch.cuda.current_device()
    reserved = call(cuda.cuMemAddressReserve, 3 * _SIZE, _SIZE, 0, 0)
    memory, start = call(cuda.cuMemCreate, _SIZE, kind, 0), int(reserved) + _SIZE
    call(cuda.cuMemMap, start, _SIZE, 0, memory, 0)
    call(cuda.cuMemSetAccess, start, _SIZE, [access], 1)
    interface = {"shape": (_SIZE,), "typestr": "|u1", "data": (start, False), "version": 3}
    mapped = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    yield mapped.view(torch.bfloat16).normal_()
    torch.cuda.synchronize()
    call(cuda.cuMemUnmap, start, _SIZE)
    call(cuda.cuMemRelease, memory)
    call(cuda.cuMemAddressFree, reserved, 3 * _SIZE)


@pytest.mark.parametrize("edge", ["start", "end"])
@pytest.mark.parametrize("dim", [40, 128, 136])
@pytest.mark.parametrize("rows", [3, 700])
def test_zero_filled_rows_read_nothing_outside_the_array(arch, torch, island, edge, dim, rows):
    size = rows * 2 * dim
    stored = (island[:size] if edge == "start" else island[-size:]).view(1, rows, 2, dim)
    used = torch.tensor([0, 1, rows] * 100, dtype=torch.int32, device="cuda")

    def attend(x):
        repeated = x.expand(len(used), -1, -1, -1)
        return aot_attention.attention(repeated, repeated, repeated, seqused_k=used)

    assert torch.equal(attend(stored), attend(stored.clone()))
