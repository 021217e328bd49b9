from dataclasses import astuple, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.detection import PanopticQuality

from uni3d.basics.files import InputError
from uni3d.metrics.pq import DPQ, PQ
from uni3d.metrics.scores import ImageScores
from uni3d.scene.records import CLASSES, WALL, PanopticImage


def patchwork(rng, void):
    """A true picture of blocks, and a prediction that is shifted and partly wrong."""
    blocks = np.stack([rng.choice([0] * void + [2, 3, 3, 9, 10, 11], (4, 5)), rng.choice([1, 2, 300], (4, 5))])
    truth = blocks.repeat(6, 1).repeat(6, 2)
    blocks[0] = np.where((rng.random((4, 5)) < 0.2) | (blocks[0] == 0), rng.choice([2, 3, 4, 10], (4, 5)), blocks[0])
    prediction = np.roll(blocks.repeat(6, 1).repeat(6, 2), rng.integers(-2, 3, 2), (1, 2))
    return [PanopticImage(np.ones((24, 30)), *labels) for labels in (prediction, truth)]


@given(st.integers(0, 10_000), st.booleans())
def test_pq_equals_torchmetrics(seed, void):
    """Void is in the truth only: torchmetrics also forgives predicted void, which the standard and DPQ do not."""
    rng, ours = np.random.default_rng(seed), PQ()
    theirs = PanopticQuality(range(1, WALL), range(WALL, 13), return_sq_and_rq=True)
    for _ in range(3):
        pair = patchwork(rng, void)
        ours.add(*pair)
        theirs.update(*(torch.from_numpy(np.dstack([each.classes, each.instances]))[None] for each in pair))
    assert astuple(ours.mean()) == pytest.approx((100 * theirs.compute()).tolist(), abs=1e-4)


def row(classes, instances=None, depth=2.0):
    return PanopticImage(
        np.broadcast_to(depth, (1, len(classes))), np.array([classes]), np.array([instances or classes])
    )


def test_the_authors_scorer_keeps_true_walls_apart():
    truth, prediction = row([WALL] * 4, [1, 1, 1, 2]), row([WALL] * 4)
    assert PQ().add(prediction, truth).mean().pq == 100
    assert PQ(merge_stuff=False).add(prediction, truth).mean().pq == pytest.approx(75 / 1.5)


def test_dpq_voids_wrong_depth_only_where_there_is_a_true_one():
    truth, prediction = row([3] * 5, depth=[2, 2, 2, 2, 0]), row([3] * 5, depth=[2, 2.19, 2.4, np.nan, 9])
    score = DPQ().add(prediction, truth)
    assert [each.mean().pq for each in score.at.values()] == pytest.approx([60, 80, 80])


def test_merged_scores_equal_one_score():
    rng, whole, parts = np.random.default_rng(0), ImageScores(), [ImageScores() for _ in range(3)]
    for part in parts[1:]:  # the first has no frames
        prediction, truth = patchwork(rng, void=True)
        for scores in (whole, part):
            scores.add(replace(prediction, depth=np.linspace(0.9, 1.2, 30) * truth.depth), truth)
        parts[0].merge(part)
    assert parts[0].row(CLASSES) == pytest.approx(whole.row(CLASSES))


def test_wrong_sizes_and_classes_are_refused():
    with pytest.raises(InputError, match="one size"):
        ImageScores().add(row([3]), row([3, 3]))
    with pytest.raises(InputError, match="classes"):
        PQ().add(row([255]), row([3]))
