"""A planned step: one call per layer."""

from typing import Literal, NoReturn, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hal.errors import HalError
from hal.ops.attention import Attention, AttentionCall
from hal.ops.base import Call
from hal.ops.compressor import CompressCall, Compressor
from hal.ops.conv import CausalConv, ConvCall
from hal.ops.delta import DeltaCall, GatedDelta
from hal.ops.indexer import Indexer, SelectCall
from hal.ops.latent import Expand, LatentAttention, LatentCall
from hal.ops.linear import LinearAttention
from hal.ops.mamba2 import Mamba2
from hal.ops.paged import Scale
from hal.ops.ragged import RaggedAttention, RaggedCall
from hal.ops.scan import ScanCall
from hal.ops.sparse import SparseAttention, SparseCall
from hal.runtime.dispatch import Dispatcher
from hal.runtime.operators import Tracer

WithLse = tuple[Tensor, Tensor]


class Step:
    """What `Runtime.plan` returns. It works until its lane is planned again.

    T is packed tokens and H heads. Activations have the runtime's dtype, may be views, and may be
    longer than the batch. Parameters, `dt`, `g`, `beta` and `weights` may be float32, bfloat16 or
    float16. An LSE is natural-log float32 [T, H].
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._tracer = dispatcher, Tracer(dispatcher)

    def __reduce__(self) -> NoReturn:
        raise HalError("a step cannot be copied or pickled: plan another")

    @property
    def layers_left(self) -> list[str]:
        """The layers with a cache that have not run on this step."""
        return self._dispatcher.layers_left()

    def mark_run(self) -> None:
        """Say that a graph of the engine's own has just run every layer on this step."""
        self._dispatcher.mark_run()

    def close(self) -> torch.Stream | None:
        """Refuse any more calls that use a cache. Returns the stream that its work is on."""
        return self._dispatcher.close()

    # fmt: off
    @overload
    def attention(
        self, layer: str, q: Tensor, k: Tensor | None = ..., v: Tensor | None = ..., *,
        sinks: Tensor | None = ..., k_scale: Scale = ..., v_scale: Scale = ...,
        out: Tensor | None = ..., return_lse: Literal[False] = ...,
    ) -> Tensor: ...
    @overload
    def attention(
        self, layer: str, q: Tensor, k: Tensor | None = ..., v: Tensor | None = ..., *,
        sinks: Tensor | None = ..., k_scale: Scale = ..., v_scale: Scale = ...,
        out: Tensor | None = ..., return_lse: Literal[True],
    ) -> WithLse: ...
    def attention(
        self, layer: str, q: Tensor, k: Tensor | None = None, v: Tensor | None = None, *,
        sinks: Tensor | None = None, k_scale: Scale = None, v_scale: Scale = None,
        out: Tensor | None = None, return_lse: bool = False,
    ) -> Tensor | WithLse:
        """q [T, H, D], k [T, Hkv, D], v [T, Hkv, Dv], sinks [H] -> [T, H, Dv].

        Without k and v it only attends.
        """
        call = AttentionCall(q, k, v, sinks, k_scale, v_scale)
        return self._runner().attend(layer, Attention, call, out, return_lse)

    @overload
    def ragged_attention(
        self, layer: str, q: Tensor, k: Tensor, v: Tensor, *,
        out: Tensor | None = ..., return_lse: Literal[False] = ...,
    ) -> Tensor: ...
    @overload
    def ragged_attention(
        self, layer: str, q: Tensor, k: Tensor, v: Tensor, *,
        out: Tensor | None = ..., return_lse: Literal[True],
    ) -> WithLse: ...
    def ragged_attention(
        self, layer: str, q: Tensor, k: Tensor, v: Tensor, *,
        out: Tensor | None = None, return_lse: bool = False,
    ) -> Tensor | WithLse:
        """q [T, H, D], k [keys, Hkv, D], v [keys, Hkv, Dv] -> [T, H, Dv]."""
        return self._runner().attend(layer, RaggedAttention, RaggedCall(q, k, v), out, return_lse)

    @overload
    def latent_attention(
        self, layer: str, q_nope: Tensor, q_rope: Tensor, latent: Tensor | None,
        k_rope: Tensor | None, w_uk: Tensor, w_uv: Tensor, *, expand: Expand | None = ...,
        latent_scale: Scale = ..., out: Tensor | None = ..., return_lse: Literal[False] = ...,
    ) -> Tensor: ...
    @overload
    def latent_attention(
        self, layer: str, q_nope: Tensor, q_rope: Tensor, latent: Tensor | None,
        k_rope: Tensor | None, w_uk: Tensor, w_uv: Tensor, *, expand: Expand | None = ...,
        latent_scale: Scale = ..., out: Tensor | None = ..., return_lse: Literal[True],
    ) -> WithLse: ...
    def latent_attention(
        self, layer: str, q_nope: Tensor, q_rope: Tensor, latent: Tensor | None,
        k_rope: Tensor | None, w_uk: Tensor, w_uv: Tensor, *, expand: Expand | None = None,
        latent_scale: Scale = None, out: Tensor | None = None, return_lse: bool = False,
    ) -> Tensor | WithLse:
        """q_nope [T, H, nope], q_rope [T, H, rope], latent [T, L], k_rope [T, rope],
        w_uk [H, nope, L], w_uv [H, Dv, L] -> [T, H, Dv].

        `expand` is the engine's own projection from latent [n, L] to (k_nope [n, H, nope],
        v [n, H, Dv]), used for prefill. With latent and k_rope None it only attends.
        """
        call = LatentCall(q_nope, q_rope, latent, k_rope, w_uk, w_uv, expand, latent_scale)
        return self._runner().attend(layer, LatentAttention, call, out, return_lse)

    @overload
    def sparse_attention(
        self, layer: str, q: Tensor, k: Tensor | None = ..., v: Tensor | None = ..., *,
        indices: Tensor | None = ..., sinks: Tensor | None = ..., out: Tensor | None = ...,
        return_lse: Literal[False] = ...,
    ) -> Tensor: ...
    @overload
    def sparse_attention(
        self, layer: str, q: Tensor, k: Tensor | None = ..., v: Tensor | None = ..., *,
        indices: Tensor | None = ..., sinks: Tensor | None = ..., out: Tensor | None = ...,
        return_lse: Literal[True],
    ) -> WithLse: ...
    def sparse_attention(
        self, layer: str, q: Tensor, k: Tensor | None = None, v: Tensor | None = None, *,
        indices: Tensor | None = None, sinks: Tensor | None = None, out: Tensor | None = None,
        return_lse: bool = False,
    ) -> Tensor | WithLse:
        """q [T, H, D], k [T, Hkv, D], v [T, Hkv, Dv], indices int32 [T, top_k], sinks [H]
        -> [T, H, Dv].

        `indices` number the entries of the token's own sequence. With `shared_kv` there is no v.
        Without k it only attends.
        """
        call = SparseCall(q, k, v, indices, sinks)
        return self._runner().attend(layer, SparseAttention, call, out, return_lse)

    def select(
        self, layer: str, q: Tensor, k: Tensor | None, weights: Tensor, *,
        out: Tensor | None = None,
    ) -> Tensor:
        """q [T, H, D], k [T, D], weights [T, H] -> int32 [T, top_k]. Without k it only selects."""
        return self._runner().run(layer, Indexer, SelectCall(q, k, weights), out)

    def compress(
        self, layer: str, x: Tensor, gates: Tensor | None = None, bias: Tensor | None = None, *,
        out: Tensor | None = None,
    ) -> Tensor:
        """x and gates [T, W], bias [ratio, W] -> [T, C]. W is C, or with `overlap` 2·C."""
        return self._runner().run(layer, Compressor, CompressCall(x, gates, bias), out)

    def causal_conv(
        self, layer: str, x: Tensor, weight: Tensor, bias: Tensor | None = None, *,
        out: Tensor | None = None,
    ) -> Tensor:
        """x [T, C], weight [C, width], bias [C] -> [T, C]."""
        return self._runner().run(layer, CausalConv, ConvCall(x, weight, bias), out)

    def mamba2(
        self, layer: str, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *,
        D: Tensor | None = None, dt_bias: Tensor | None = None, z: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """x and z [T, H, P], dt [T, H], B and C [T, G, N], A, D and dt_bias [H] -> [T, H, P]."""
        return self._runner().run(layer, Mamba2, ScanCall(x, C, B, A, dt, dt_bias, D, z), out)

    def linear_attention(
        self, layer: str, q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, *,
        out: Tensor | None = None,
    ) -> Tensor:
        """q and k [T, H, K], v [T, H, V], slopes [H] -> [T, H, V]."""
        return self._runner().run(layer, LinearAttention, ScanCall(v, q, k, slopes), out)

    def gated_delta(
        self, layer: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *,
        A_log: Tensor | None = None, dt_bias: Tensor | None = None, out: Tensor | None = None,
    ) -> Tensor:
        """q and k [T, Hk, K], v [T, H, V], g [T, H] or [T, H, K], beta [T, H] -> [T, H, V].

        With A_log [H] and dt_bias [H] or [H, K], the gates are raw: the decay is
        -exp(A_log)·softplus(g + dt_bias), and β is sigmoid(beta).
        """
        call = DeltaCall(q, k, v, g, beta, A_log, dt_bias)
        return self._runner().run(layer, GatedDelta, call, out)
    # fmt: on

    def run(self, layer: str, call: Call, *, out: Tensor | None = None) -> Tensor:
        """Call a mixer that has no method here, with an instance of its spec's `call_type`."""
        if not isinstance(call, Call):
            raise HalError(f"run takes a hal.plugins.Call, not a {type(call).__name__}")
        own = type(call)(**call.arguments())  # a copy, since it gains the output
        return self._runner().run(layer, object, own, out)

    def _runner(self) -> Dispatcher | Tracer:
        """Each call goes to it from its own frame. After a graph break, Dynamo would skip a shared
        frame that holds no tensor, and then trace the dispatcher."""
        return self._tracer if is_dynamo_compiling() else self._dispatcher
