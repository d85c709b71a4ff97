"""The inputs that transformers' `generate` prepared for a padded batch, as packed tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hal import HalError

_CACHES = ("cache", "past_key_values", "cache_params")
_HANDLED = {"attention_mask", "position_ids", "inputs_embeds", "logits_to_keep", "use_cache"}
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # 0 for text
_PICTURE_TYPES = (1, 2)  # an image, and a video's frame
_IMAGES = (
    "mm_encoder_outputs",
    "pixel_values",
    "image_sizes",
    "image_grid_thw",
    "image_position_ids",
)


@dataclass(frozen=True)
class Packed:
    """Some tokens of each row, one row after another.

    Attributes:
        lengths: Of the rows.
        by_token: The model's inputs that have an entry for each token, [1, T, ...].
        positions: [1, T], or [axes, 1, T] where an image's tokens have several.
        images: The inputs for the one step that runs `image_tokens`.
        image_tokens: From the first token of any image to the last.
        image_ranges: (row, start, end) of each image, by the types of the tokens.
    """

    lengths: list[int]
    by_token: dict[str, Tensor]
    positions: Tensor
    images: dict[str, Any] = field(default_factory=dict)
    image_tokens: range = range(0)
    image_ranges: list[tuple[int, int, int]] = field(default_factory=list)

    def steps(self, size: int) -> list[tuple[int, int]]:
        """(begin, end) of steps of that many tokens. The images' step is as long as it must be."""
        total, images = sum(self.lengths), self.image_tokens
        steps, begin = [], 0
        while begin < total:
            end = min(begin + size, total)
            if images.start < end < images.stop:
                end = images.start if begin < images.start else images.stop
            steps.append((begin, end))
            begin = end
        return steps

    def inputs(self, begin: int, end: int) -> dict[str, Any]:
        inputs = {name: values[:, begin:end] for name, values in self.by_token.items()}
        inputs["position_ids"] = self.positions[..., begin:end]
        return inputs | self.images if begin <= self.image_tokens.start < end else inputs

    def next_positions(self) -> Tensor:
        """Of the token after each row, [rows]."""
        ends = torch.tensor(self.lengths).cumsum(0).to(self.positions.device)
        return self.positions.flatten(0, -2)[-1, ends - 1] + 1


def marks_images(given: Mapping[str, Any]) -> bool:
    """Whether the types of the tokens say that some are an image's."""
    return any(given.get(name) is not None and given[name].any() for name in _TOKEN_TYPES)


def pack(
    input_ids: Tensor, given: Mapping[str, Any], *, config: Any, device: torch.device, listed: bool
) -> Packed:
    """Drop the padding of a batch, and refuse any input that would have no effect."""
    if given.get("is_causal") is False:
        raise HalError("is_causal is false, and cached attention is causal")
    given = {name: value for name, value in given.items() if not _is_unset(value)}
    takes_images = listed and hasattr(config, "vision_config")
    _refuse_others(given, takes_images)
    by_token = {name: given[name] for name in _TOKEN_TYPES if name in given}
    if "inputs_embeds" in given:
        by_token["inputs_embeds"] = first = given["inputs_embeds"]
    else:
        by_token["input_ids"] = first = input_ids
    kept = _real_tokens(given.get("attention_mask"), first.shape[:2]).to(device)
    by_token = {name: values.to(device)[kept][None] for name, values in by_token.items()}
    if "input_ids" in by_token and (by_token["input_ids"] < 0).any():
        raise HalError("input_ids has a negative token id")

    positions = given["position_ids"].to(device) if "position_ids" in given else kept.cumsum(1) - 1
    positions = positions.expand(*positions.shape[:-2], *kept.shape)[..., kept].unsqueeze(-2)
    images = {name: given[name] for name in _IMAGES if name in given}
    lengths = kept.sum(1).tolist()
    pictured = torch.zeros(sum(lengths), dtype=torch.bool)
    for name in by_token.keys() & _TOKEN_TYPES:
        pictured |= torch.isin(by_token[name][0].cpu(), torch.tensor(_PICTURE_TYPES))
    return Packed(
        lengths=lengths,
        by_token=by_token,
        positions=positions,
        images=images,
        image_tokens=_hull(pictured | _filled(by_token, config) if images else pictured),
        image_ranges=_runs(pictured, lengths),
    )


def _is_unset(value: object) -> bool:
    return value is None or value is False or (isinstance(value, dict) and not value)


def _refuse_others(given: Mapping[str, Any], takes_images: bool) -> None:
    # transformers renames the argument, so which name the caller used is not known.
    if any(getattr(given.get(name), "_is_user_defined", False) for name in _CACHES):
        raise HalError(
            "hal keeps a cache of its own, and cannot continue from past_key_values= or cache="
        )
    known = {*_HANDLED, *_CACHES, *(_IMAGES + _TOKEN_TYPES if takes_images else ())}
    others = given.keys() - known
    if takes_images:
        others |= given.get("mm_encoder_outputs", {}).keys() - {"image"}
    if others:
        raise HalError(f"hal cannot generate from these inputs: {', '.join(sorted(others))}")


def _real_tokens(mask: Tensor | None, shape: torch.Size) -> Tensor:
    if mask is None:
        mask = torch.ones(shape)
    if mask.shape != shape:
        raise HalError(f"attention_mask has shape {list(mask.shape)}, and the tokens {list(shape)}")
    kept = mask.cpu() != 0
    if not kept.numel() or not kept.any(dim=1).all():
        raise HalError("a prompt of the batch is empty")
    if (wrong := (kept[:, :-1] & ~kept[:, 1:]).any(dim=1)).any():
        raise HalError(
            f"row {int(wrong.int().argmax())} of attention_mask has padding after a token; pad on "
            "the left, with padding_side='left'"
        )
    return kept


def _filled(by_token: Mapping[str, Tensor], config: Any) -> Tensor:
    """Which tokens the model may replace with an image's features."""
    if "input_ids" not in by_token:
        return torch.ones(by_token["inputs_embeds"].shape[1], dtype=torch.bool)
    filled: Tensor = by_token["input_ids"][0].cpu() == config.image_token_id
    if not filled.any():
        raise HalError("there are images, and input_ids has no image token")
    return filled


def _hull(marked: Tensor) -> range:
    places = marked.nonzero()[:, 0].tolist()
    return range(places[0], places[-1] + 1) if places else range(0)


def _runs(marked: Tensor, lengths: list[int]) -> list[tuple[int, int, int]]:
    runs = []
    for row, own in enumerate(marked.split(lengths) if marked.any() else ()):
        edges = torch.nn.functional.pad(own, (1, 1)).diff().nonzero().view(-1, 2)
        runs += [(row, start, end) for start, end in edges.tolist()]
    return runs
