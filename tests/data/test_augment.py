from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from helpers import CONTINUOUS, build
from rrl.data.replay.augment import shift_images


@pytest.mark.parametrize("layout", ["first", "last"])
def test_all_frames_of_a_row_move_alike_by_each_of_the_nine_shifts(layout):
    images, vector = np.random.default_rng(0).integers(256, size=(200, 3, 2, 6, 7), dtype=np.uint8), torch.ones(200, 3)
    stored = torch.as_tensor(np.moveaxis(images, 2, -1) if layout == "last" else images)
    batch = replace(build(CONTINUOUS)[1].sample(200), observations={"image": stored, "vector": vector})
    moved = shift_images(batch, SimpleNamespace(images={"image": layout})).observations
    assert moved["vector"] is vector and moved["image"].dtype == torch.uint8
    padded, found = np.pad(images, [(0, 0)] * 3 + [(1, 1)] * 2, mode="edge"), set()
    for row, ours in zip(padded, moved["image"].movedim(-1, 2) if layout == "last" else moved["image"], strict=True):
        (shift,) = (
            (y, x) for y, x in product(range(3), repeat=2) if (row[..., y : y + 6, x : x + 7] == ours.numpy()).all()
        )
        found.add(shift)
    assert len(found) == 9
