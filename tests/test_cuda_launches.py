"""The launches, memsets and host syncs of every op's CUDA kernels, at a small size."""

import pytest
from torch.utils._pytree import tree_leaves

from tests.catalogue import ENTRIES

pytestmark = pytest.mark.emulated

# Forward, and forward with backward for the ops that have one. Some entries call two or three ops.
COUNTS = {
    "nms": [(2, 0, 1)],
    "batched_nms": [(2, 0, 1)],
    "nms_after_a_score_filter": [(2, 0, 1)],
    "nms_rotated": [(4, 0, 2)],
    "soft_nms": [(1, 0, 1)],
    "padded_nms": [(2, 0, 0)],
    "roi_align": [(1, 0, 0), (5, 0, 0)],
    "roi_align_of_a_list": [(1, 0, 0), (5, 0, 0)],
    "roi_pool": [(1, 0, 0), (3, 0, 0)],
    "position_sensitive": [(2, 0, 0), (6, 0, 0)],
    "roi_align_rotated": [(1, 0, 0), (5, 0, 0)],
    "multiscale_roi_align": [(1, 0, 0), (5, 0, 0)],
    "warp_regions": [(1, 0, 0), (5, 0, 0)],
    "box_iou": [(1, 0, 0), (3, 0, 0)],
    "box_iou_of_centres": [(1, 0, 0), (3, 0, 0)],
    "box_iou_of_rotated": [(4, 0, 0), (12, 0, 0)],
    "generalized_box_iou": [(1, 0, 0), (3, 0, 0)],
    "distance_box_iou": [(1, 0, 0), (3, 0, 0)],
    "complete_box_iou": [(1, 0, 0), (3, 0, 0)],
    "box_ioa": [(1, 0, 0), (3, 0, 0)],
    "paired_box_iou": [(1, 0, 0), (2, 0, 0)],
    "generalized_and_distance_losses": [(2, 0, 0), (4, 0, 0)],
    "complete_box_iou_loss": [(1, 0, 0), (2, 0, 0)],
    "match_boxes": [(2, 1, 0)],
    "encode_boxes": [(1, 0, 0), (2, 0, 0)],
    "decode_boxes": [(1, 0, 0), (2, 0, 0)],
    "generate_proposals": [(7, 1, 0)],
    "select_detections": [(4, 0, 0)],
    "box_utilities": [(3, 0, 0), (6, 0, 0)],
    "remove_small_boxes": [(2, 1, 1)],
    "masks_to_boxes": [(1, 0, 0)],
}


@pytest.mark.parametrize("name", ENTRIES)
def test_an_op_makes_its_known_launches_and_syncs_only_to_learn_a_length(emulator, name):
    entry = ENTRIES[name]
    inputs = entry.arguments(grad=True)

    def both_passes():
        sum(output.sum() for output in tree_leaves(entry.function(*inputs))).backward()

    passes = [lambda: entry.function(*inputs), *[both_passes] * bool(entry.gradients)]
    counts = [tuple(emulator.counts(function)) for function in passes]
    assert counts == COUNTS[name]
    assert (counts[-1][2] == 0) == entry.fixed_shape
