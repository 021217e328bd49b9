from dataclasses import astuple, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from uni3d.metrics.prq import PROTOCOLS, PRQ, scored_segments
from uni3d.scene.records import CEILING, WALL, PanopticVolume
from uni3d.scene.volume_files import FrameName, read_volume


def rolled(shift, axis):
    """`np.roll` on the stored volume, in which axes 0 and 1 are reversed."""
    step = np.eye(3, dtype=int)[axis] * (shift if axis == 2 else -shift)
    return lambda volume: replace(volume, coords=(volume.coords + step) % 256)


def merged_by_class(volume):
    return replace(volume, instances=np.where(volume.classes < WALL, volume.classes, volume.instances))


def chairs_as_sofas(volume):
    return replace(volume, classes=np.where(volume.classes == 3, 4, volume.classes))


@pytest.fixture(scope="module")
def truths(house):
    return [read_volume(FrameName(house, f"_{name}")) for name in ("0004", "0009", "0014")]


@pytest.mark.parametrize(
    ("change", "authors"),
    [
        (rolled(0, 0), (100, 100, 100)),
        (rolled(2, 2), (70.3865, 70.3865, 100)),
        (rolled(4, 2), (48.5464, 51.3988, 90.4762)),
        (rolled(3, 0), (65.3545, 65.3545, 100)),
        (rolled(-2, 1), (65.7320, 65.7320, 100)),
        (merged_by_class, (82.0985, 86.3015, 90)),
        (chairs_as_sofas, (77.1429, 85.7143, 77.1429)),
    ],
)
def test_equals_the_authors_scorer(truths, change, authors):
    score = PRQ()
    for truth in truths:
        score.add(change(truth), truth)
    assert astuple(score.mean()) == pytest.approx(authors, abs=1e-4)


def bars(*segments):
    """Rows of 10 voxels, from (class, instance, y)."""
    rows = np.array([(120 + x, y, 150, label, instance) for label, instance, y in segments for x in range(10)]).reshape(
        -1, 5
    )
    return PanopticVolume(rows[:, :3], np.zeros(len(rows)), rows[:, 3], rows[:, 4], 3)


def test_counts_by_hand():
    score = PRQ().add(bars((3, 1, 101), (3, 2, 140), (4, 3, 120)), bars((3, 300, 100), (3, 7, 120)))
    assert list(score.per_class()) == ["chair"]  # the sofa is not in the truth
    assert astuple(score.mean()) == pytest.approx((25, 50, 50))  # one match of IoU 2/4, one spurious, one missed


def test_ceilings_are_ignored_and_walls_are_one_segment():
    truth = bars((WALL, 1, 100), (WALL, 2, 120), (CEILING, 3, 90))
    assert PRQ().add(bars((WALL, 5, 100), (WALL, 5, 120), (CEILING, 6, 140)), truth).mean().prq == 100


def test_an_empty_prediction_scores_zero():
    assert astuple(PRQ().add(bars(), bars((2, 1, 100))).mean()) == (0, 0, 0)


def test_matterports_segments_equal_the_dense_definition(frame):
    rng = np.random.default_rng(0)
    frustum = rng.random((256,) * 3) < 0.9
    volume = frame.volume.on_grid((0, 0, 60))  # the floor now runs out of the grid's far side
    volume = replace(volume, distance=rng.uniform(-3, 3, len(volume.coords)))
    label, voxels = next(
        each for each in scored_segments(volume, PROTOCOLS["matterport"], frustum) if each[0] == WALL + 1
    )
    mask = torch.from_numpy(volume.dense((volume.classes == label) & (abs(volume.distance) < 2)))[None].float()
    thick = F.max_pool3d(F.pad(F.max_pool3d(mask, 3, 2, 1), (2, 0) * 3), 3, 1)[0].numpy() > 0
    assert np.array_equal(voxels, np.flatnonzero(thick & frustum[::2, ::2, ::2]))


def test_matterport_scores_the_ceiling_in_the_truths_own_grid():
    ours = bars((CEILING, 3, 90))
    assert PRQ("matterport").add(ours, ours.on_grid((0, 9, 0))).per_class()["ceiling"].prq == 100
    assert PRQ("matterport").add(bars((CEILING, 3, 99)), ours.on_grid((0, 9, 0))).mean().prq == 0
