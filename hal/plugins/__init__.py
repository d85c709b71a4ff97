"""The vendor's side: all that a driver imports, beside the names of `hal` itself."""

from hal.ops.attention import AttentionCall
from hal.ops.base import Arg, Cache, Call, Role, SlotCopy, StateSpec
from hal.ops.compressor import CompressCall
from hal.ops.conv import CHANNEL_TILE, ConvCall
from hal.ops.delta import DeltaCall
from hal.ops.entries import EntrySpec
from hal.ops.indexer import SelectCall
from hal.ops.latent import AbsorbedCall, LatentCall
from hal.ops.merge import Merge, MergeCall
from hal.ops.paged import QUANTISED, Gather, PagedSpec, Scale, Write
from hal.ops.ragged import RaggedCall
from hal.ops.records import Record
from hal.ops.ring import POSITION_TILE, RingSpec
from hal.ops.scan import ScanCall, ScanShape, ScanSpec
from hal.ops.span import DRAFT_BITS, SPAN
from hal.ops.sparse import SparseCall
from hal.plugins.hooks import hookimpl
from hal.plugins.kernel import Kernel, Setup
from hal.plugins.rows import Column, Rows
from hal.utils.fields import Array, spans, starts
from hal.utils.tensors import Scratch, as_bits, store_where, to_device

__all__ = [
    "CHANNEL_TILE",
    "DRAFT_BITS",
    "POSITION_TILE",
    "QUANTISED",
    "SPAN",
    "AbsorbedCall",
    "Arg",
    "Array",
    "AttentionCall",
    "Cache",
    "Call",
    "Column",
    "CompressCall",
    "ConvCall",
    "DeltaCall",
    "EntrySpec",
    "Gather",
    "Kernel",
    "LatentCall",
    "Merge",
    "MergeCall",
    "PagedSpec",
    "RaggedCall",
    "Record",
    "RingSpec",
    "Role",
    "Rows",
    "Scale",
    "ScanCall",
    "ScanShape",
    "ScanSpec",
    "Scratch",
    "SelectCall",
    "Setup",
    "SlotCopy",
    "SparseCall",
    "StateSpec",
    "Write",
    "as_bits",
    "hookimpl",
    "spans",
    "starts",
    "store_where",
    "to_device",
]
