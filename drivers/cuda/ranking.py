"""Where the libraries' kernels rank, against our Triton kernels and among themselves."""

from collections.abc import Sequence
from typing import Any

from hal.plugins import Kernel

from .fa3 import Fa3Absorbed, Fa3Decode, Fa3Prefill, Fa3Ragged
from .flashinfer_paged import FlashInferAbsorbed, FlashInferDecode, FlashInferPrefill
from .flashinfer_ragged import FlashInferContext, FlashInferRagged
from .flashmla import FlashMlaDecode, FlashMlaPrefill
from .trtllm import TrtllmRagged
from .trtllm_paged import TrtllmAbsorbed, TrtllmDecode, TrtllmPrefill

HOPPER = ("sm_90",)
BLACKWELL = "sm_100", "sm_103", "sm_107"

# Best first, each with the architectures on which it also goes before our Triton kernels. On Hopper
# that is by measurement. On Blackwell it follows vLLM and SGLang, and `open`'s trial guards it.
RANKING: dict[type[Kernel[Any]], tuple[str, ...]] = {
    TrtllmRagged: BLACKWELL,
    TrtllmPrefill: BLACKWELL,
    TrtllmDecode: BLACKWELL,
    TrtllmAbsorbed: BLACKWELL,
    FlashInferContext: HOPPER,
    Fa3Ragged: HOPPER,
    FlashInferRagged: HOPPER,
    Fa3Prefill: HOPPER,
    FlashInferPrefill: HOPPER,
    Fa3Decode: (),
    FlashInferDecode: (),
    FlashInferAbsorbed: HOPPER,
    Fa3Absorbed: HOPPER,
    FlashMlaPrefill: HOPPER,
    FlashMlaDecode: (),
}
# Of those that do not go first, the ones that still go before one of ours.
BEFORE: dict[type[Kernel[Any]], str] = {FlashMlaDecode: "triton-sparse"}


def ranked(architecture: str, own: Sequence[type[Kernel[Any]]]) -> list[type[Kernel[Any]]]:
    ahead = [kernel for kernel, leads in RANKING.items() if architecture in leads]
    order = [*ahead]
    for kernel in own:
        order += [library for library, name in BEFORE.items() if name == kernel.name]
        order.append(kernel)
    return [*order, *(kernel for kernel in RANKING if kernel not in order)]
