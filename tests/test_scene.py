"""What `reconstruct` returns and saves."""

import gc
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from ipywidgets import Widget
from PIL import Image

import uni3d
from uni3d.basics.files import InputError
from uni3d.data.arrange import furnish
from uni3d.data.catalogue import Stock
from uni3d.data.render import Stage
from uni3d.data.views import find_viewpoint, photograph, room_frames
from uni3d.geometry.camera import Camera, transform
from uni3d.geometry.meshes import Mesh, join
from uni3d.geometry.rays import Tracer, view_rays
from uni3d.scene.records import CLASSES, WALL
from uni3d.scene.room_files import to_html
from uni3d.scene.view import PALETTE
from uni3d.use.lenses import through_lens
from uni3d.use.reconstruct import SAMPLE, SAMPLE_FOV


@pytest.fixture(scope="module")
def glb(saved):
    return trimesh.load_scene(saved / "scene.glb")


def test_the_files(saved, scene):
    assert {path.name for path in saved.iterdir()} == {
        ".uni3d.json",
        "scene.json",
        "scene.glb",
        "view.html",
        "overview.png",
        "depth.png",
    }
    described = json.loads((saved / "scene.json").read_text())
    assert (described["format_version"], described["camera"]["source"], described["warnings"]) == (1, "given", [])
    assert all(set(item) == {"id", "class", "score", "box", "supported_by"} for item in described["objects"])
    with Image.open(saved / "depth.png") as depth, Image.open(SAMPLE) as picture:
        assert (depth.size, depth.mode) == (picture.size, "I;16")
        assert abs(np.array(depth) / 1000 - scene.depth).max() < 0.001


def test_glb_is_upright_in_metres_and_agrees_with_json(saved, glb):
    floor, wall = glb.geometry["floor"].vertices, glb.geometry["wall"].vertices
    assert np.percentile(abs(floor[:, 1]), 95) < 0.09
    assert 1.2 < wall[:, 1].max() < 3.5
    objects = json.loads((saved / "scene.json").read_text())["objects"]
    assert len(objects) >= 2
    for item in objects:
        x, y, z = glb.geometry[f"{item['class']}_{item['id']}"].vertices.T
        local = (np.stack([x, -z, y], axis=1) - item["box"]["centre"]) @ np.transpose(item["box"]["axes"])
        assert np.allclose(np.ptp(local, axis=0), item["box"]["size"], atol=0.1)  # the mesh is a skin round the surface


def test_glb_lines_up_with_the_photo_through_its_own_camera(saved, glb, scene):
    data = (saved / "scene.glb").read_bytes()
    header = json.loads(data[20 : 20 + int.from_bytes(data[12:16], "little")])
    [node], lens = [node for node in header["nodes"] if "camera" in node], header["cameras"][0]["perspective"]
    height, width = scene.image.classes.shape
    assert lens["aspectRatio"] == pytest.approx(width / height)
    camera = Camera.from_focal(width, height, height / 2 / np.tan(lens["yfov"] / 2))
    pose = np.reshape(node["matrix"], (4, 4)).T @ np.diag([1, -1, -1, 1])
    mesh = join(
        [
            Mesh(each.vertices, each.faces, np.full(len(each.faces), CLASSES.index(name.split("_")[0])))
            for name, each in glb.geometry.items()
        ]
    )
    hits = Tracer(mesh).cast(pose[:3, 3], view_rays(camera, pose))
    seen = np.where(hits.face >= 0, mesh.parts[hits.face], 0).reshape(height, width)
    assert (seen == scene.image.classes).mean() > 0.8
    assert (seen == scene.image.classes)[scene.image.classes < WALL].mean() > 0.85
    assert np.median(abs(hits.reach.reshape(height, width) - scene.image.depth)) < 0.12
    to_room = np.array(json.loads((saved / "scene.json").read_text())["camera"]["camera_to_room"])
    assert np.allclose(pose[[0, 2, 1]] * [[1], [-1], [1]], to_room[:3], atol=1e-5)


def test_the_page_shows_the_room_in_a_browser_offline(browser, saved, scene):
    page = browser.new_context(offline=True, viewport={"width": 800, "height": 600}).new_page()
    page.goto((saved / "view.html").as_uri())
    largest = max(scene.room.objects, key=lambda item: len(item.mesh.faces))
    page.get_by_text(largest.label, exact=True).first.wait_for(timeout=60_000)
    page.wait_for_timeout(2000)
    shot = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    hue, saturation, value = np.moveaxis(np.array(shot.convert("HSV"), int), -1, 0)
    wanted = Image.new("RGB", (1, 1), tuple(PALETTE[CLASSES.index(largest.label)])).convert("HSV").getpixel((0, 0))[0]
    assert ((abs((hue - wanted + 128) % 256 - 128) < 8) & (saturation > 60)).mean() > 0.005
    assert 0.1 < (value < 245).mean() < 0.9


def test_a_failed_save_leaves_the_earlier_result_whole(scene, saved, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    earlier = shutil.copytree(saved, tmp_path / "earlier")
    (earlier / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in earlier.iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr("uni3d.scene.room_files.to_html", full_disk)
        for folder in (earlier, tmp_path / "new"):
            with pytest.raises(OSError, match="No space"):
                replace(scene, warnings=["changed"]).save(folder)
    assert list(tmp_path.iterdir()) == [earlier]
    assert {path: path.read_bytes() for path in earlier.iterdir()} == before
    assert (scene.save(earlier) / "notes.txt").read_text() == "mine"


def test_a_path_an_image_and_an_array_give_one_scene(scene, model):
    with Image.open(SAMPLE) as image:
        for source in (image, np.array(image)):
            assert np.array_equal(
                uni3d.reconstruct(source, model, fov=SAMPLE_FOV).volume.instances, scene.volume.instances
            )


def test_the_cameras_height_sets_the_scale(model):
    low, high = (uni3d.reconstruct(SAMPLE, model, fov=SAMPLE_FOV, camera_height=height) for height in (1.1, 1.5))
    assert (low.camera.above_floor, high.camera.above_floor) == (1.1, 1.5)
    assert np.median(high.depth / low.depth) > 1.1
    for scene in (low, high):
        assert abs(np.median(scene.room.surfaces["floor"].vertices[:, 2])) < 0.05


def test_a_narrow_and_a_wide_lens_put_the_walls_within_15_percent(model):
    narrow, wide = (replace(Camera.from_fov(320, 240, fov), above_floor=1.4, tilt=(-0.25, 0.0)) for fov in (50, 90))
    differences = []
    for rng in map(np.random.default_rng, range(4)):
        stage = Stage(furnish(rng, Stock(folder=None), True))
        pose = find_viewpoint(rng, stage, narrow)
        frames = [photograph(np.random.default_rng(0), stage, camera, pose, True) for camera in (narrow, wide)]
        near, far = (
            uni3d.reconstruct(each.picture.pixels, model, fov=each.picture.camera.fov, camera_height=1.4).depth
            for each in frames
        )
        differences.append(np.median(abs(through_lens(far, wide, narrow) / near - 1)[frames[0].image.classes == WALL]))
    assert np.median(differences) < 0.15


def test_a_sensors_depth_is_used_and_gives_the_pose(model):
    frame = next(room_frames(5, Stock(folder=None), lived_in=True, volumes=0))
    camera, millimetres = frame.picture.camera, np.rint(frame.image.depth * 1000).astype(np.uint16)
    millimetres[100:120, 100:140] = 0
    scene = uni3d.reconstruct(frame.picture.pixels, model, fov=camera.fov, depth=millimetres)
    assert abs(scene.depth - frame.image.depth)[millimetres > 0].max() < 0.001
    assert np.median(abs(scene.depth / frame.image.depth - 1)[millimetres == 0]) < 0.1
    assert np.allclose(scene.camera.tilt, camera.tilt, atol=0.03)
    assert scene.camera.above_floor == pytest.approx(camera.above_floor, abs=0.06)
    points = transform(scene.camera.to_room, camera.unproject(frame.image.depth))[::9, ::9].reshape(-1, 3)
    from scipy.spatial import KDTree

    gaps, _ = KDTree(join([mesh for *_, mesh in scene.room.meshes()]).vertices).query(points)
    assert np.median(gaps) < 0.06


@pytest.mark.parametrize(
    ("depth", "cause"), [(np.full((240, 320), 2500.0), "millimetres"), (np.ones((320, 240)), "shape")]
)
def test_unusable_depth_is_explained(model, depth, cause):
    with pytest.raises(InputError, match=cause):
        uni3d.reconstruct(SAMPLE, model, depth=depth)


def test_a_portrait_picture(model):
    with Image.open(SAMPLE) as image:
        scene = uni3d.reconstruct(image.crop((150, 0, 490, 480)), model)
    assert scene.depth.shape == (480, 340)
    assert scene.camera.source == "assumed"
    assert scene.room.objects
    assert {"wall", "floor"} <= set(scene.room.surfaces)


def test_each_device_gives_the_same_room(scene, device):
    other = uni3d.reconstruct(SAMPLE, fov=SAMPLE_FOV, device=device)
    assert [item.label for item in other.room.objects] == [item.label for item in scene.room.objects]
    assert np.median(abs(other.depth - scene.depth)) < 0.01


def test_a_saved_page_leaves_nothing_in_memory(scene):
    def widgets():
        to_html(scene.room)
        gc.collect()
        return sum(issubclass(type(each), Widget) for each in gc.get_objects())

    assert widgets() >= widgets()
