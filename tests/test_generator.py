import itertools
import json

import numpy as np
import pytest
import shapely
import trimesh

from uni3d.basics.files import InputError
from uni3d.data.arrange import footprint, furnish, top_height
from uni3d.data.catalogue import DEBIAN_FURNITURE, Stock, load_piece, read_catalogue
from uni3d.data.folders import find_frames
from uni3d.data.front3d import read_frame, write_frame
from uni3d.data.generated import SetPlan, generate, load_generated, save_generated
from uni3d.data.voxelise import distance_field


@pytest.fixture(scope="module")
def rooms():
    return [furnish(np.random.default_rng(seed), Stock(folder=None)) for seed in range(30)]


def test_every_object_touches_its_supporter(rooms):
    kinds = set()
    for room in rooms:
        by_id, outline = {item.id: item for item in room.objects}, shapely.Polygon(room.layout.floor)
        for item in room.objects:
            bottom, top = item.mesh.vertices[:, 2].min(), item.mesh.vertices[:, 2].max()
            assert outline.buffer(0.002).contains(footprint(item.box))
            if item.supported_by == "floor":
                assert bottom == pytest.approx(0, abs=1e-6)
            elif item.supported_by == "ceiling":
                assert top == pytest.approx(room.layout.height)
            elif item.supported_by == "wall":
                assert outline.exterior.distance(footprint(item.box)) < 0.09
            else:
                assert item.supported_by < item.id  # so there is no cycle
                under = top_height(by_id[item.supported_by].mesh, item.box.centre[None, :2])
                assert bottom == pytest.approx(under[0], abs=0.006)
            kinds.add(item.supported_by if isinstance(item.supported_by, str) else "object")
    assert kinds == {"floor", "wall", "ceiling", "object"}


def test_only_tucked_chairs_share_floor_space(rooms):
    for room in rooms:
        for first, second in itertools.combinations([item for item in room.objects if item.supported_by == "floor"], 2):
            if footprint(first.box).intersection(footprint(second.box)).area > 1e-3:
                assert (first.label, second.label) == ("desk", "chair")


def test_rooms_vary_and_hold_matching_sets(rooms):
    assert sum(len(room.layout.floor) > 4 for room in rooms) > 10
    assert all({"door", "window"} == {opening.kind for opening in room.layout.openings} for room in rooms)
    assert len({item.label for room in rooms for item in room.objects}) == 9
    pairs = [(a, b) for room in rooms for a, b in itertools.combinations(room.objects, 2) if a.model == b.model]
    assert len(pairs) > 20
    assert all(np.allclose(a.box.size, b.box.size) for a, b in pairs)


def test_distance_field_equals_brute_force():
    rng = np.random.default_rng(0)
    corners = rng.uniform(100, 125, (12, 1, 3)) + rng.normal(0, 5, (12, 3, 3))
    coords, distance, _ = distance_field(corners, np.ones((256,) * 3, bool))
    points = np.indices((25, 25, 25)).reshape(3, -1).T * 2 + 88
    nearest = [trimesh.triangles.closest_point(np.repeat(each[None], len(points), 0), points) for each in corners]
    exact = np.linalg.norm(np.array(nearest) - points, axis=2).min(0).clip(max=12)
    field = np.full((256,) * 3, 12.0)
    field[*coords.T] = distance
    error = abs(field[*points.T] - exact)
    assert error[exact < 1].max() < 1e-4
    assert np.percentile(error, 99.9) < 0.02


def test_both_layouts_keep_a_frame(frame, tmp_path):
    save_generated(tmp_path / "frame_0000.npz", frame)
    write_frame(tmp_path, frame)
    for again in (load_generated(tmp_path / "frame_0000.npz"), read_frame(tmp_path, "0000")):
        assert again.picture.camera == frame.picture.camera
        assert (again.picture.pixels == frame.picture.pixels).all()
        assert abs(again.image.depth - frame.image.depth).max() < 6e-4
        assert (again.image.instances == frame.image.instances).all()
        for name in ("coords", "classes", "instances", "weights"):
            assert (getattr(again.volume, name) == getattr(frame.volume, name)).all()
        assert abs(again.volume.distance - frame.volume.distance).max() < 0.026
    with np.load(tmp_path / "segmap_0000.mapped.npz") as file:
        assert (file["data"].dtype, file["data"].shape) == (np.uint32, (240, 320, 2))


def test_a_set_is_the_same_however_it_was_made(tmp_path):
    generate(tmp_path / "at once", SetPlan(3, 1, 0), None, workers=2)
    generate(tmp_path / "resumed", SetPlan(1, 1, 0), None)
    generate(tmp_path / "resumed", SetPlan(3, 1, 0), None)
    generate(tmp_path / "validation", SetPlan(3, 1, 0, split="validation"), None)
    first, second, other = (
        [f.read().picture.pixels for f in find_frames(tmp_path / name)] for name in ("at once", "resumed", "validation")
    )
    assert np.array_equal(first, second)
    assert not any(np.array_equal(a, b) for a in first for b in other)
    with pytest.raises(InputError, match="other settings"):
        generate(tmp_path / "resumed", SetPlan(3, 1, 0, seed=1), None)


@pytest.mark.skipif(not DEBIAN_FURNITURE.exists(), reason="needs the package sweethome3d-furniture")
def test_catalogue_is_split_credited_and_true_to_size(tmp_path):
    entries = read_catalogue(DEBIAN_FURNITURE)
    assert 0.1 < np.mean([entry.split == "validation" for entry in entries]) < 0.3
    for split in ("train", "validation"):
        assert {entry.split for role in Stock(split).entries.values() for entry in role} == {split}
    for entry in entries[::25]:
        assert np.allclose(load_piece(entry).box.size, entry.size)
    record = json.loads((generate(tmp_path, SetPlan(1, 1, 0)) / "set.json").read_text())
    assert any("Scopia" in credit for credit in record["furniture_by"])
