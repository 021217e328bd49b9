import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uni3d.data.front3d import read_frame
from uni3d.geometry.boxes import fit_upright_box
from uni3d.geometry.camera import Camera, room_from_camera, tilt_from_up, transform, upright_pose
from uni3d.geometry.grid import benchmark_mask, frustum_mask, to_index, to_metres
from uni3d.geometry.meshes import iso_surface, labelled_surface

angles = st.floats(-1.2, 1.2)


@given(angles, angles, angles)
def test_tilt_survives_a_round_trip(pitch, roll, yaw):
    rotation = room_from_camera(pitch, roll, yaw)
    assert np.allclose(rotation @ rotation.T, np.eye(3))
    assert np.isclose(np.linalg.det(rotation), 1)
    assert np.allclose(tilt_from_up(rotation[2]), (pitch, roll))


@given(angles, st.floats(0.1, 3), st.floats(0.1, 3))
def test_fitted_box_recovers_a_turned_one(yaw, width, depth):
    corners = np.indices((2, 2, 2)).reshape(3, -1).T * (width, depth, 0.5)
    points = transform(upright_pose(2, -1, 0.3, yaw), corners)
    box = fit_upright_box(points)
    assert box.contains(points, 1e-9).all()
    assert np.isclose(box.size.prod(), width * depth * 0.5)


@pytest.mark.parametrize("points", [[(1, 2, 3)], [(1, 2, 0), (1, 2, 1)], [(0, 0, 0), (1, 1, 0), (2, 2, 0)]])
def test_flat_clouds_get_a_finite_box(points):
    assert fit_upright_box(np.array(points, float)).contains(np.array(points), 1e-9).all()


def test_frustum_follows_an_off_centre_camera():
    camera = Camera(200, 300, 250, 260, cx=60, cy=200)
    pixels = camera.project(to_metres(np.argwhere(frustum_mask(camera))))
    assert np.allclose([pixels.min(0), pixels.max(0)], [(-0.5, -0.5), (199.5, 299.5)], atol=0.2)


def test_nothing_near_a_surface_gives_an_empty_mesh():
    coords = np.array([(1, 2, 3)])
    assert not len(iso_surface(coords, np.array([2.0])).faces)
    assert not len(labelled_surface(coords, np.array([0.0]), np.array([0])).faces)


def test_benchmark_mask_equals_the_stored_one(outside):
    with np.load(outside("real/front3d/frustum_mask.npz")) as stored:
        assert (benchmark_mask() == stored[stored.files[0]].astype(bool)).all()


def test_real_depth_lands_on_the_real_surface(house):
    from scipy.ndimage import map_coordinates

    frame = read_frame(house, "0004")
    indices = to_index(frame.picture.camera.unproject(frame.image.depth)[10:-10, 10:-10]).reshape(-1, 3)
    distance = frame.volume.dense(frame.volume.distance, 12)
    assert np.median(map_coordinates(distance, indices.T, order=1)) < 0.5  # a voxel off would give 1
    classes = frame.volume.dense(frame.volume.classes)[*np.rint(indices).astype(int).T]
    assert (classes == frame.image.classes[10:-10, 10:-10].ravel()).mean() > 0.9
