"""Batches that share a card's SMs among their images in different ways."""

import pytest

from .test_padded_nms import batch, check


# On 132 SMs each image gets two blocks.
@pytest.mark.parametrize("images", [64, 66])
def test_images_with_only_two_blocks_each_are_exact(device, images):
    boxes, scores, idxs = batch(images, 2100, objects=10)
    scores[1:-1] -= 0.99
    check(device, boxes, scores, 2000, idxs, 0)
