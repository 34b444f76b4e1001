"""Changes a batch's images at random, so that a network cannot tell the logged episodes apart by their pixels."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from rrl.core.observations import named_parts
from rrl.data import Batch, Frames, Spec

SHIFT_SHARE = 0.05  # of a side, as in DrQ's 4 of 84 pixels (Kostrikov et al. 2021)


def shift_images(batch: Batch, spec: Spec) -> Batch:
    """All frames of a row move by the same few pixels, so that no motion is added. The edge's pixels fill the gap."""
    batch = replace(batch, observations=_with_shifts(batch.observations, spec))
    return batch if batch.whole is None else replace(batch, whole=_with_shifts(batch.whole, spec.for_critics))


def _with_shifts(frames: Frames, spec: Spec) -> Frames:
    parts = dict(named_parts(frames))
    for name, layout in spec.images.items():
        for axis in (-3, -2) if layout == "last" else (-2, -1):
            parts[name] = _shifted(parts[name], axis)
    return cast(Frames, parts.get("", parts))


def _shifted(images: Tensor, axis: int) -> Tensor:
    rows, side, shape = len(images), images.shape[axis], [len(images)] + [1] * (images.ndim - 1)
    most, shape[axis] = max(1, round(SHIFT_SHARE * side)), side
    offsets = torch.randint(-most, most + 1, (rows, 1), device=images.device)
    places = (torch.arange(side, device=images.device) + offsets).clamp(0, side - 1)
    return images.gather(axis, places.view(shape).expand_as(images))
