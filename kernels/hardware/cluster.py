"""Copies between the shared memories of a cluster's thread blocks."""

from cutlass import Int32

from . import ptx


def send_bulk(address: Int32, size: int, barrier: Int32, rank: Int32) -> None:
    """Copies bytes to the same address in thread block `rank`, whose `barrier` counts them."""
    text = (
        "{ .reg .b32 target, counter; mapa.shared::cluster.u32 target, $0, $3;"
        " mapa.shared::cluster.u32 counter, $2, $3;"
        " cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
        " [target], [$0], $1, [counter]; }"
    )
    ptx.asm(text, [], address, size, barrier, rank)
