"""Layers that share their kernels."""

from collections.abc import Mapping, Sequence

from hal.cache.budget import round_up
from hal.cache.groups import Group, Layer
from hal.cache.scales import quantised_parts
from hal.errors import HalError
from hal.ops.base import Cache, Spec, StateSpec
from hal.ops.shard import shard_of
from hal.ops.sparse import SparseAttention
from hal.runtime.choice import Choice, Chooser
from hal.runtime.staging import Staging
from hal.utils.tensors import SCRATCH_ALIGN


class LayerSet:
    """The layers of one cache group that have equal specs: they share kernels and a plan."""

    def __init__(self, choice: Choice, layers: Sequence[Layer]) -> None:
        self.choice, self.layers, self.group = choice, layers, layers[0].group
        self.has_state = isinstance(choice.spec, StateSpec)
        self.takes_indices = isinstance(choice.spec, SparseAttention) and bool(choice.spec.top_k)
        self.sharded = shard_of(choice.spec) is not None
        self.quantised = quantised_parts(layers[0])
        setup = next(iter(choice.kernels.values())).setup
        self.staging = Staging(choice.spec, setup.dtype, setup.driver.device, choice.alignment)
        self.write = choice.kernels.get("write")
        self.raw_gates = all(kernel.raw_gates for kernel in choice.kernels.values())
        self.workspace = max(kernel.workspace for kernel in choice.kernels.values())
        # If short rows run on a second stream: where their scratch starts, after the long rows'.
        self.second_scratch: int | None = None
        if self.write and (short := choice.kernels["short"]).second_stream:
            self.second_scratch = round_up(choice.kernels["long"].workspace, SCRATCH_ALIGN)
            self.workspace = max(self.workspace, self.second_scratch + short.workspace)


def choose_for_layers(chooser: Chooser, layers: Mapping[str, Layer]) -> dict[str, LayerSet]:
    """Each layer's set. Sets of one spec and page size share a choice of kernels."""
    choices: dict[tuple[Spec, int], Choice] = {}
    members: dict[tuple[Choice, Group | None], list[Layer]] = {}
    for layer in layers.values():
        spec, size = layer.spec, layer.group.page_size if layer.group else 1
        if (spec, size) not in choices:
            choices[spec, size] = chooser.choose(spec, size, layer.parts, layer.standard)
        members.setdefault((choices[spec, size], layer.group), []).append(layer)
    sets = [LayerSet(choice, alike) for (choice, _), alike in members.items()]
    return {layer.name: layer_set for layer_set in sets for layer in layer_set.layers}


def refuse_unusable(choice: Choice, layers: Sequence[Layer], bound: Mapping[str, Cache]) -> None:
    """Refuse caches, by layer, that the kernels of these layers cannot use."""
    caches = [bound[layer.name] for layer in layers]
    bare = [layer.name for layer in layers if layer.is_bare(bound[layer.name])]
    if bare and choice.converter:
        where = f"layer {bare[0]!r} is bound to a bare state"
        if len(bare) < len(layers):
            raise HalError(f"{where}, and so must be all with its spec, or none")
        for kernel in choice.kernels.values():
            if not kernel.bare_state:
                raise HalError(f"{where}, and {kernel.name} needs the parts {[*layers[0].parts]}")
    for kernel in choice.all:
        if reason := kernel.spec == choice.spec and kernel.decline_caches(caches):
            raise HalError(
                f"{kernel.name} cannot use these caches, and no other kernel may: {reason}"
            )
