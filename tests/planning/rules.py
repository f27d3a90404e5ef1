"""What every plan must obey, whichever planner made it."""

from aot_attention._plan import (
    ITEM_BYTES,
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    Address,
    Clear,
    Launch,
    Scalar,
    TensorMap,
)

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_INTEGER_BITS = {"i32": 32, "i64": 64}


def launches(plan):
    return [step for step in plan.steps if isinstance(step, Launch)]


def names_read(plan):
    """The buffers and scalars that reach a parameter of some kernel."""
    values = [each.arguments[name] for each in launches(plan) for name in each.kernel.parameters]
    sources = (value.base if isinstance(value, TensorMap) else value for value in values)
    return {source[0] for source in sources if isinstance(source, Address | Scalar)}


def check_plan(plan, call):
    buffers = _Buffers(plan, call)
    for step in plan.steps:
        if isinstance(step, Clear):
            buffers.check_range(step.start, step.size)
            continue
        assert all(1 <= n <= most for n, most in zip(step.grid, _MOST_BLOCKS, strict=True))
        assert step.grid[0] % step.cluster == 0
        assert step.kernel.arch == call.device.arch
        assert step.kernel.shared_bytes <= call.device.shared_bytes
        for name, kind in step.kernel.parameters.items():
            value, place = step.arguments[name], f"{step.kernel.name}'s {name}"
            if kind in _INTEGER_BITS and isinstance(value, Scalar):
                assert value.name in call.scalars, place
            elif kind in _INTEGER_BITS:
                limit = 2 ** (_INTEGER_BITS[kind] - 1)
                assert isinstance(value, int) and -limit <= value < limit, place
            elif kind == "f32":
                assert isinstance(value, int | float) or value.name in call.scalars, place
            elif kind == "address" and value != 0:
                buffers.check_range(value, 0)
            elif value != 0:
                _check_tensor_map(value, buffers)


def _check_tensor_map(tensor_map, buffers):
    """The conditions of cuTensorMapEncodeTiled, and that the map reaches only its own buffer."""
    base, element_bytes, dims, strides, box, swizzle, extent = tensor_map
    assert 1 <= len(dims) == len(box) == len(strides) + 1 <= 5
    assert element_bytes in (1, 2, 4, 8)
    assert buffers.misalignment(base) == 0
    assert all(1 <= size <= 2**32 for size in dims)
    assert all(0 <= stride < 2**40 and stride % 16 == 0 for stride in strides)
    assert all(1 <= side <= 256 for side in box)
    assert box[0] * element_bytes % 16 == 0
    assert swizzle == 0 or (swizzle in (32, 64, 128) and box[0] * element_bytes <= swizzle)
    reach = sum((size - 1) * stride for size, stride in zip(dims[1:], strides, strict=True))
    buffers.check_range(base, extent or reach + dims[0] * element_bytes)


class _Buffers:
    def __init__(self, plan, call):
        self._specs = {**call.arrays, **plan.results}
        self._workspace_bytes = plan.workspace_bytes

    def misalignment(self, address):
        if address.buffer == WORKSPACE:
            return address.offset % WORKSPACE_ALIGNMENT
        return (self._specs[address.buffer].misalignment + address.offset) % 16

    def check_range(self, start, size):
        low, high = self._bounds(start.buffer)
        assert low <= start.offset <= start.offset + size <= high, (start, size)

    def _bounds(self, name):
        if name == WORKSPACE:
            return 0, self._workspace_bytes
        shape, strides, dtype, _ = self._specs[name]
        if 0 in shape:
            return 0, 0
        item = ITEM_BYTES[dtype]
        spans = [(size - 1) * stride * item for size, stride in zip(shape, strides, strict=True)]
        return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + item
