"""Properties of boxes at any angle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from uni3d.data.scene_state import describe_obb, read_obb
from uni3d.geometry.boxes import OrientedBox, box_around
from uni3d.geometry.camera import transform
from uni3d.metrics.detection import box_iou
from uni3d.panorama.box_head import BoxCodes
from uni3d.relations.separation import Boxes, penetration, upright

rngs = st.integers(0, 10**6).map(np.random.default_rng)


def any_box(rng):
    axes = Rotation.from_quat(rng.normal(size=4)).as_matrix()
    return OrientedBox(rng.normal(0, 0.6, 3), rng.uniform(0.1, 2, 3), axes)


def points_in(box, rng):
    return transform(box.from_unit_cube, rng.uniform(-0.5, 0.5, (20_000, 3)))


@given(rngs)
def test_iou_equals_sampling_wherever_the_pair_is(rng):
    first, second, other = any_box(rng), any_box(rng), any_box(rng)
    shared = second.contains(points_in(first, rng)).mean() * first.size.prod()
    iou = box_iou(first, second)
    assert iou == pytest.approx(shared / (first.size.prod() + second.size.prod() - shared), abs=0.01)
    pose = np.block([[other.axes, 50 * other.centre[:, None]], [np.zeros(3), 1]])
    assert box_iou(second.moved(pose), first.moved(pose)) == pytest.approx(iou, abs=1e-6)
    assert box_iou(first, first) == pytest.approx(1, abs=1e-6)


@given(rngs)
def test_boxes_penetrate_exactly_when_they_share_volume(rng):
    first, second = any_box(rng), any_box(rng)
    assert (penetration(Boxes.of([first]), Boxes.of([second]))[0] > 0) == (box_iou(first, second) > 0)


@given(rngs)
def test_the_upright_box_holds_the_tilted_one(rng):
    box = any_box(rng)
    outer = upright(Boxes.of([box]))
    assert np.allclose(outer.axes[0, :, 2], (0, 0, 1))
    assert np.allclose(outer.outside(box.corners()).max(0), 0, atol=1e-9)


@given(rngs)
def test_both_codes_give_the_box_back(rng):
    tilted, level = any_box(rng), box_around(rng.normal((3, 1, 1), 0.4, (9, 3)), rng.uniform(-7, 7))
    assert box_iou(read_obb(describe_obb(tilted, np.eye(4)), np.eye(4)), tilted) > 0.9999
    assert np.allclose(BoxCodes.of(Boxes.of([level])).boxes()[0].corners(), level.corners(), atol=1e-4)
