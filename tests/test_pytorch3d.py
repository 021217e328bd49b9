"""Against PyTorch3D's stored answers, which `fixtures/make_pytorch3d.py` records."""

import numpy as np
import pytest
from fixtures.make_pytorch3d import FIXTURE, LENS

from uni3d.geometry.boxes import OrientedBox
from uni3d.geometry.camera import Camera
from uni3d.geometry.meshes import Mesh
from uni3d.geometry.rays import Tracer, view_rays
from uni3d.metrics.detection import box_iou
from uni3d.relations.separation import Boxes, penetration
from uni3d.scene.pytorch3d import camera_arguments

CASE = dict(np.load(FIXTURE))
PAIRS = [list(map(OrientedBox, *row)) for row in zip(CASE["centres"], CASE["sizes"], CASE["axes"], strict=True)]


def test_box_iou_equals_box3d_overlap():
    assert 100 < (CASE["iou"] > 0).sum() < 200
    assert [box_iou(*pair) for pair in PAIRS] == pytest.approx(CASE["iou"], abs=1e-4)


def test_boxes_penetrate_exactly_where_they_share_volume():
    depths = penetration(*(Boxes.of([pair[side] for pair in PAIRS]) for side in (0, 1)))
    assert ((depths > 0) == (CASE["iou"] > 0))[abs(depths) > 0.01].all()


def test_their_rasteriser_sees_what_we_see_through_the_bridge():
    camera = Camera(**LENS)
    for name, value in camera_arguments(camera, CASE["pose"]).items():  # the bridge is still the one that was checked
        assert value == pytest.approx(CASE[name], abs=1e-6)
    tracer = Tracer(Mesh(CASE["vertices"], CASE["faces"], CASE["faces"][:, 0]))
    depth = tracer.cast(CASE["pose"][:3, 3], view_rays(camera, CASE["pose"])).reach.reshape(CASE["depth"].shape)
    assert depth.std() > 0.3
    assert (abs(depth - CASE["depth"]) < 1e-3).mean() > 0.995
