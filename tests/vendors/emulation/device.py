"""A stream and a graph for the CPU.

Work runs at once. A graph replays torch's operators and the libraries' launches on the recorded
tensors, with their host arguments frozen, and runs none of the Python that issued them.
"""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

RECORDING = []  # the graph that is being captured, if one is
WAITS = torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default


class Stream:
    """Also an event, which has always passed."""

    def record_event(self, event=None):
        return self

    def query(self):
        return True

    def synchronize(self):
        assert not RECORDING, "a capture cannot wait for the device"

    def record(self, stream):
        assert not RECORDING, "a plan was made inside a capture"

    def wait_event(self, event):
        assert isinstance(event, Stream)


STREAM = Stream()


class Graph(TorchDispatchMode):
    def __init__(self, function):
        super().__init__()
        self.launches = []
        RECORDING.append(self)
        try:
            with self:
                self.result = function()
        finally:
            RECORDING.pop()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in WAITS, f"{operator} waits for the device in a capture"
        again = functools.partial(operator, *args, **kwargs or {})
        recorded = again()

        def replay():
            for old, new in zip(tree_leaves(recorded), tree_leaves(again())):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        if not operator.is_view:
            self.launches.append(replay)
        return recorded

    def replay(self):
        with torch.no_grad():
            for launch in self.launches:
                launch()


def launch(function):
    """Marks compiled code that is no torch operator: a graph takes its whole call as one node."""

    @functools.wraps(function)
    def launched(*args):
        with _disable_current_modes():
            function(*args)
        if RECORDING:
            RECORDING[-1].launches.append(lambda: function(*args))

    return launched


def attend(q, k, v, scale, causal, window_left=-1, cap=0.0, beyond=None):
    """(out, natural LSE) of one request. `beyond` are values that its last tile also loads."""
    with torch.autocast("cpu", enabled=False):
        group = q.shape[1] // k.shape[1]
        k, v = (x.float().repeat_interleave(group, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->qhk", q.float(), k) * scale
        if cap:
            scores = cap * torch.tanh(scores / cap)
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        hidden = (ahead > 0) & causal | (ahead < -window_left) & (window_left >= 0)
        scores = scores.masked_fill(hidden[:, None], -torch.inf)
        out = torch.einsum("qhk,khd->qhd", scores.softmax(-1), v)
    if beyond is not None:
        out += (0 * beyond.float()).sum(0).repeat_interleave(group, 0)
    return out, scores.logsumexp(-1)


def tokens_of(cache, pages, first, last):
    """Positions first .. last of a sequence with these pages."""
    positions = torch.arange(first, last)
    found = pages[positions // cache.shape[1]].long()
    assert ((found >= 0) & (found < len(cache))).all(), "a page outside the cache is read"
    bits = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    return bits[found, positions % cache.shape[1]].view(cache.dtype)


def assert_vectors(*tensors):
    """Loads are of 16 bytes."""
    for x in tensors:
        assert x.stride(-1) == 1 and x.data_ptr() % 16 == 0
        assert all(n == 1 or s * x.element_size() % 16 == 0 for n, s in pairs(x)[:-1]), x.stride()


def assert_32_bit(*tensors):
    for x in tensors:
        assert sum((n - 1) * stride for n, stride in pairs(x)) < 2**32, "an offset overflows"


def assert_ints(*tensors):
    assert all(x.dtype == torch.int32 and x.dim() == 1 and x.is_contiguous() for x in tensors)


def pairs(x):
    return list(zip(x.shape, x.stride()))
