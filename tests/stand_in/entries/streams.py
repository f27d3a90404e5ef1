"""Streams, events and graphs. Work never waits, so their part in ordering is only recorded."""

import ctypes

from ..driver import DEFAULT_STREAMS, Driver, Int, entry, put
from ..records import Event, Graph, Refusal, Status, Stream, require


@entry("cuStreamCreate")
def create_stream(d: Driver, out: int, flags: Int) -> None:
    put(out, d.new_stream(d.device()))


@entry("cuStreamDestroy_v2")
def destroy_stream(d: Driver, stream: int) -> None:
    d.destroy(stream, Stream)


@entry("cuStreamGetCtx")
def get_stream_context(d: Driver, stream: int, out: int) -> None:
    put(out, d.primary_contexts[d.stream(stream).device])


@entry("cuStreamSynchronize", "cuStreamQuery")
def synchronise_stream(d: Driver, stream: int) -> None:
    require(not d.stream(stream).capture, "it is capturing", Status.STREAM_CAPTURE_UNSUPPORTED)


@entry("cuStreamWaitEvent")
def wait_for_event(d: Driver, stream: int, event: int, flags: Int) -> None:
    d.stream(stream)
    d.look_up(event, Event)


@entry("cuEventCreate")
def create_event(d: Driver, out: int, flags: Int) -> None:
    put(out, d.new_handle(Event(d.device())))


@entry("cuEventDestroy_v2")
def destroy_event(d: Driver, event: int) -> None:
    d.destroy(event, Event)


@entry("cuEventRecord")
def record_event(d: Driver, event: int, stream: int) -> None:
    same = d.look_up(event, Event).device == d.stream(stream).device
    require(same, "the event and the stream are on different devices", Status.INVALID_HANDLE)


@entry("cuEventSynchronize", "cuEventQuery")
def synchronise_event(d: Driver, event: int) -> None:
    d.look_up(event, Event)


@entry("cuStreamIsCapturing")
def is_capturing(d: Driver, stream: int, out: int) -> None:
    put(out, d.stream(stream).capture is not None, ctypes.c_int)


@entry("cuStreamBeginCapture_v2")
def begin_capture(d: Driver, stream: int, mode: Int) -> None:
    require(stream not in DEFAULT_STREAMS, "a default stream", Status.STREAM_CAPTURE_UNSUPPORTED)
    require(not d.stream(stream).capture, "it is capturing already", Status.ILLEGAL_STATE)
    d.stream(stream).capture = Graph()


@entry("cuStreamEndCapture")
def end_capture(d: Driver, stream: int, out: int) -> None:
    graph, d.stream(stream).capture = d.stream(stream).capture, None
    if graph is None:
        raise Refusal(Status.ILLEGAL_STATE, "it is not capturing")
    put(out, d.new_handle(graph))


@entry("cuGraphInstantiateWithFlags", since=11040)
def instantiate(d: Driver, out: int, graph: int, flags: int) -> None:
    put(out, d.new_handle(d.look_up(graph, Graph)))


@entry("cuGraphLaunch")
def replay(d: Driver, graph: int, stream: int) -> None:
    for work in d.look_up(graph, Graph).work:
        d.submit(stream, work)


@entry("cuGraphDestroy", "cuGraphExecDestroy")
def destroy_graph(d: Driver, graph: int) -> None:
    d.destroy(graph, Graph)


@entry("cuThreadExchangeStreamCaptureMode")
def exchange_capture_mode(d: Driver, mode: int) -> None:
    previous, d.thread.capture_mode = d.thread.capture_mode, ctypes.c_int.from_address(mode).value
    put(mode, previous, ctypes.c_int)
