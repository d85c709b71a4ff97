"""Streams, events and graphs in place of torch.npu's, which need a device.

Work runs at once. A graph, like a real one, replays the recorded operators on the recorded tensors
with their host arguments frozen, and runs none of the Python that issued them.
"""

import contextlib
import inspect
from types import SimpleNamespace

import torch
import torch_npu
from torch.utils._python_dispatch import TorchDispatchMode

from .operators import tensors

aten = torch.ops.aten
NEEDS_THE_HOST = (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default)


class Event:
    def synchronize(self):
        assert not STATE.graph, "a capture cannot wait for the device"


class Stream(Event):
    def __init__(self):
        self.follows = {}  # by stream, how many of its replays this one's work comes after
        self.replays = 0

    def __ne__(self, other):
        return other is not None and other is not self  # as torch.Stream has it

    def record_event(self, event=None):
        return event or Event()

    def wait_event(self, event):
        assert isinstance(event, Event)

    def wait_stream(self, other):
        self.follows[other] = other.replays


DEFAULT = Stream()
STATE = SimpleNamespace(stream=DEFAULT, graph=None, group=None, update=None)


class ExternalEvent:
    recorded = False

    def wait(self, stream):
        def passed():
            assert self.recorded, "the graph would hang on an event that nobody records"

        STATE.graph.nodes.append(passed)

    def reset(self, stream):
        STATE.graph.nodes.append(lambda: setattr(self, "recorded", False))

    def record(self, stream):
        self.recorded = True


class Launch:
    def __init__(self, operator, args, kwargs, result):
        self.operator, self.args, self.kwargs, self.result = operator, args, kwargs, result

    def __call__(self):
        result = self.operator(*self.args, **self.kwargs)
        for target, found in zip(tensors(self.result), tensors(result)):
            if target.data_ptr() != found.data_ptr():
                target.copy_(found)

    def addresses(self):
        return [(t.data_ptr(), t.shape) for t in tensors(self.args, self.kwargs)]


class Recorder(TorchDispatchMode):
    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in NEEDS_THE_HOST, f"{operator} waits for the device in a capture"
        kwargs = {k: list(v) if isinstance(v, list) else v for k, v in (kwargs or {}).items()}
        result = None if STATE.update else operator(*args, **kwargs)
        if not operator.is_view:
            self.nodes.append(Launch(operator, args, kwargs, result))
        return tuple(kwargs["out"]) if STATE.update else result


class NPUGraph:
    def __init__(self):
        self.nodes, self.last_stream = [], None

    def replay(self):
        with torch.no_grad():
            for node in self.nodes:
                node()
        self.last_stream = STATE.stream
        STATE.stream.replays += 1


@contextlib.contextmanager
def stream(stream):
    before, STATE.stream = STATE.stream, stream
    try:
        yield
    finally:
        STATE.stream = before


@contextlib.contextmanager
def graph(npu_graph, stream=None):
    assert stream is not DEFAULT, "a capture needs a stream of its own"
    before = STATE.stream
    STATE.graph, STATE.stream = npu_graph, stream or Stream()
    try:
        with Recorder(npu_graph.nodes):
            yield
    finally:
        STATE.graph, STATE.stream = None, before


def graph_task_group_begin(stream):
    assert stream is STATE.stream
    STATE.group = len(STATE.graph.nodes)


def graph_task_group_end(stream):
    assert len(STATE.graph.nodes) == STATE.group + 1, "a task group holds one operator"
    return STATE.graph, STATE.group


def graph_task_update_begin(stream, handle):
    last = handle[0].last_stream
    assert stream is STATE.stream and stream is not last
    assert not last or stream.follows.get(last) == last.replays, "the graph may still be running"
    STATE.update = handle, Recorder([]).__enter__()


def graph_task_update_end(stream):
    ((npu_graph, at), recorder), STATE.update = STATE.update, None
    recorder.__exit__(None, None, None)
    [new], old = recorder.nodes, npu_graph.nodes[at]
    assert (new.operator, new.addresses()) == (old.operator, old.addresses())
    npu_graph.nodes[at] = new


def current_stream(device=None):
    return STATE.stream


def is_current_stream_capturing():
    return STATE.graph is not None


def device(device):
    return contextlib.nullcontext()


STAND_INS = (
    Stream,
    ExternalEvent,
    NPUGraph,
    stream,
    graph,
    device,
    current_stream,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
    is_current_stream_capturing,
)


def install():
    """Each stand-in must have its original's name, and a function its original's parameters."""
    for stand_in in STAND_INS:
        original = getattr(torch_npu.npu, stand_in.__name__)
        if inspect.isfunction(stand_in):
            ours, theirs = (set(inspect.signature(f).parameters) for f in (stand_in, original))
            assert ours <= theirs, f"{stand_in.__name__} takes {theirs}, not {ours}"
        setattr(torch_npu.npu, stand_in.__name__, stand_in)
