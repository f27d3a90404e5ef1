"""One real call, checked against the reference. With no GPU, the plan that an H100 would run."""

from .. import _native
from .._errors import DriverError, Unsupported
from .._launch import driver
from .._launch.explain import explain
from .comparison import Case, Random, compare

_Q, _KV = Random((2, 300, 8, 128), "bfloat16"), Random((2, 300, 2, 128), "bfloat16")
_CASE = Case(
    f"attention(q, k, v, causal=True) in bfloat16, with q {_Q.shape} and k and v {_KV.shape}",
    "attention",
    (_Q, _KV, _KV),
    {"causal": True},
)


def main() -> int:
    print(_CASE.title)
    try:
        ordinal = _native.current_device()
        driver.device(ordinal)
    except (DriverError, Unsupported) as error:
        print(f"No usable GPU, so nothing is run: {error}\nAn H100 would run this plan.")
        print(explain(_CASE.function, *_CASE.arguments, device="sm_90", **_CASE.options))
        print("In a clone, ./demo runs it in an emulator.")
        return 0
    print(explain(_CASE.function, *_CASE.arguments, device=ordinal, **_CASE.options))
    verdict = compare(_CASE)
    outcome = "matches" if verdict.passed else "DOES NOT MATCH"
    print(f"The result {outcome} the float64 reference: {verdict}.")
    return 0 if verdict.passed else 1
