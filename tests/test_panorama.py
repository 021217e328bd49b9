"""`understand_panorama`, and what went wrong for users of similar tools."""

import json
import math
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from PIL import Image

import uni3d
from uni3d.basics.files import InputError
from uni3d.data.buildings import layout_surfaces
from uni3d.data.houses import CEILING_PAINT
from uni3d.data.panoramas import read_panorama
from uni3d.data.render import Stage
from uni3d.data.scene_state import tree_faults
from uni3d.data.shapes import Finish
from uni3d.geometry.camera import upright_pose
from uni3d.geometry.equirect import rotated
from uni3d.metrics.detection import box_iou
from uni3d.metrics.layouts import layout_iou
from uni3d.panorama.alignment import Alignment
from uni3d.panorama.boundaries import true_boundaries
from uni3d.panorama.horizon import HorizonHead
from uni3d.panorama.manhattan import fit_layout, visible_part
from uni3d.panorama.render import render_panorama, render_panorama_truth
from uni3d.panorama.tripod import moved_room
from uni3d.relations.heuristic import support_tree
from uni3d.scene.records import Layout, Room
from uni3d.use.panorama import SAMPLE, SAMPLE_HEIGHT
from uni3d.use.reconstruct import SAMPLE as PHOTO


def understand(image, height=SAMPLE_HEIGHT):
    return uni3d.understand_panorama(image, camera_height=height, device="cpu")


@pytest.fixture(scope="module")
def whole():
    return understand(SAMPLE)


def assert_same_room(found, expected, layout=0.97, boxes=0.75):
    assert layout_iou(found.layout, expected.layout)[1] > layout
    sure = [item for item in expected.objects if item.score > 0.6 and item.box.size.min() > 0.2]
    best = [
        max((box_iou(item.box, it.box) for it in found.objects if it.label == item.label), default=0) for item in sure
    ]
    assert len(sure) >= 3
    assert np.median(best) > boxes


def test_the_files(whole, tmp_path):
    folder = whole.save(tmp_path / "room")
    assert {path.name for path in folder.glob("[!.]*")} == {"scene.json", "scene.glb", "view.html", "overview.png"}
    described, glb = json.loads((folder / "scene.json").read_text()), trimesh.load_scene(folder / "scene.glb")
    assert (described["warnings"], described["camera"]["camera_height"]) == ([], SAMPLE_HEIGHT)
    assert glb.geometry["ceiling"].vertices[:, 1] == pytest.approx(described["layout"]["height"])
    for item in described["objects"]:
        x, y, z = glb.geometry[f"{item['class']}_{item['id']}"].vertices.T
        local = (np.stack([x, -z, y], axis=1) - item["box"]["centre"]) @ np.transpose(item["box"]["axes"])
        assert np.allclose(abs(local).max(0), np.divide(item["box"]["size"], 2), atol=0.002)
    assert_same_room(uni3d.read_room(folder / "scene.json"), whole.room, 0.999, 0.99)


def test_the_support_is_a_tree_that_the_boxes_follow(whole):
    tree = support_tree(whole.room)
    assert None not in tree.values()
    assert not list(tree_faults(tree))
    bottoms = [item.box.corners()[:, 2].min() for item in whole.room.objects if item.supported_by == "floor"]
    assert np.allclose(bottoms, 0, atol=1e-6)
    assert len(bottoms) >= 2


def test_rolling_by_37_degrees_turns_the_room_and_nothing_else(whole):
    columns = round(1024 * 37 / 360)
    rolled = understand(np.roll(whole.pixels, columns, axis=1))
    assert_same_room(rolled.room, moved_room(whole.room, upright_pose(0, 0, yaw=-columns * math.pi / 512)), 0.99, 0.95)
    assert [item.label for item in rolled.room.objects] == [item.label for item in whole.room.objects]


def test_an_object_across_the_seam_is_one_object(whole):
    largest = whole.masks[whole.masks.sum((1, 2)).argmax()]
    shift = -int(largest.sum(0).argmax())
    rolled, expected = understand(np.roll(whole.pixels, 2 * shift, axis=1)), np.roll(largest, shift, axis=1)
    [mask] = [mask for mask in rolled.masks if (mask & expected).sum() > 0.5 * mask.sum()]
    assert (mask[:, 0].any(), mask[:, -1].any()) == (True, True)
    assert (mask & expected).sum() > 0.9 * (mask | expected).sum()
    assert mask.sum() == pytest.approx(largest.sum(), rel=0.05)


def test_a_tilted_camera_gives_the_same_upright_room(whole):
    held = Alignment((math.radians(-14), math.radians(9)))
    tilted = understand(rotated(whole.pixels, held.rotation.T))
    assert np.allclose(tilted.camera.tilt, held.tilt, atol=math.radians(0.7))
    assert_same_room(tilted.room, whole.room, 0.9, 0.6)


def test_the_cameras_height_sets_the_metres(whole):
    assumed = uni3d.understand_panorama(SAMPLE, device="cpu")
    assert ["assumed a camera 1.6 m" in warning for warning in assumed.warnings] == [True]
    assert np.allclose(assumed.room.layout.floor * SAMPLE_HEIGHT / 1.6, whole.room.layout.floor)
    assert np.allclose(assumed.room.objects[0].box.size * SAMPLE_HEIGHT / 1.6, whole.room.objects[0].box.size)
    with pytest.raises(InputError, match="metres"):
        understand(SAMPLE, 160)


def test_an_l_shaped_room_keeps_its_handedness():
    layout = Layout(np.array([(-1, -1.2), (4, -1.2), (4, 1), (1.2, 1), (1.2, 3), (-1, 3.0)]), 2.6)
    finishes = {"wall": Finish.PAINT, "floor": Finish.FLOORING, "ceiling": CEILING_PAINT}
    bare = layout_surfaces(layout)
    surfaces = {kind: replace(bare[kind], parts=bare[kind].parts + finish) for kind, finish in finishes.items()}
    stage = Stage(Room([], surfaces, layout, viewpoint=np.array([0, 0, 1.3])))
    pixels = render_panorama(np.random.default_rng(0), stage, render_panorama_truth(stage, 1024)[1], 1024)
    found = understand(pixels, 1.3).room.layout
    assert layout_iou(found, layout)[1] > 0.85
    assert layout_iou(found, Layout(layout.floor * (1, -1), 2.6))[1] < 0.6


def test_too_few_corners_give_a_flagged_fallback(monkeypatch):
    real = HorizonHead.forward

    def cornerless(self, features):
        output = real(self, features)
        return replace(output, boundaries=replace(output.boundaries, corners=0 * output.boundaries.corners))

    monkeypatch.setattr(HorizonHead, "forward", cornerless)
    scene = understand(SAMPLE)
    assert (len(scene.room.layout.floor), "fallback" in scene.warnings[0]) == (4, True)


def test_a_blank_picture_is_flagged_and_can_be_saved(tmp_path):
    scene = understand(np.full((512, 1024, 3), 128, np.uint8))
    assert any("unreliable" in warning or "fallback" in warning for warning in scene.warnings)
    assert uni3d.read_room(scene.save(tmp_path) / "scene.json").layout.height > SAMPLE_HEIGHT


def gpano(top, height, width=2048, as_elements=False):
    fields = {"FullPanoWidthPixels": 2048, "FullPanoHeightPixels": 1024, "CroppedAreaTopPixels": top}
    fields |= {"CroppedAreaImageWidthPixels": width, "CroppedAreaImageHeightPixels": height}
    form = "<GPano:{0}>{1}</GPano:{0}>" if as_elements else 'GPano:{0}="{1}"'
    return " ".join(form.format(*field) for field in fields.items()).encode()


@pytest.mark.parametrize("as_elements", [False, True])
def test_a_strip_is_padded_from_its_metadata(whole, as_elements, tmp_path):
    strip = Image.fromarray(whole.pixels[90:440])
    strip.save(tmp_path / "strip.jpg", quality=95, xmp=gpano(180, 700, as_elements=as_elements))
    scene = understand(tmp_path / "strip.jpg")
    assert "padded" in scene.warnings[0]
    assert_same_room(scene.room, whole.room, 0.9, 0.6)


@pytest.mark.parametrize(
    ("crop", "xmp", "cause"),
    [
        (np.s_[90:440], b"", "no GPano"),
        (np.s_[220:300], gpano(440, 160), "at least 25°"),
        (np.s_[128:384, :512], gpano(256, 512, 1024), "180° across"),
    ],
)
def test_other_strips_are_refused(whole, crop, xmp, cause, tmp_path):
    Image.fromarray(whole.pixels[crop]).save(tmp_path / "strip.jpg", xmp=xmp)
    with pytest.raises(InputError, match=cause):
        read_panorama(tmp_path / "strip.jpg")


def test_the_command_reports_photos_and_goes_on(command, whole, tmp_path):
    Image.open(PHOTO).crop((0, 100, 640, 420)).save(tmp_path / "two to one.png")
    Image.open(SAMPLE).resize((8192, 4096)).save(tmp_path / "large.jpg", quality=90)
    result = command("panorama", PHOTO, "two to one.png", "large.jpg", "--out", "out", "--camera-height", SAMPLE_HEIGHT)
    assert result.returncode == 1
    assert ["uni3d reconstruct" in line for line in result.stderr.splitlines()] == [True, True]
    assert json.loads((tmp_path / "out/large/scene.json").read_text())["camera"]["width"] == 8192
    assert_same_room(uni3d.read_room(tmp_path / "out/large/scene.json"), whole.room, 0.93)


def test_a_notebook_stores_a_picture_of_every_3d_view(whole, scene, monkeypatch):
    shown = []
    monkeypatch.delenv("IN_TEST", raising=False)
    monkeypatch.setattr("IPython.display.display", shown.append)
    for each in (whole, scene):
        each._ipython_display_()
    assert [isinstance(each, Image.Image) for each in shown] == [True, False, True, False]


def test_each_device_gives_the_same_room(whole, device):
    assert_same_room(uni3d.understand_panorama(SAMPLE, camera_height=SAMPLE_HEIGHT, device=device).room, whole.room)


def test_a_photos_model_is_named_as_such():
    with pytest.raises(InputError, match="not a panorama model"):
        uni3d.understand_panorama(SAMPLE, SAMPLE.with_name("small.safetensors"))


def test_an_r3ds_folder_is_trained_on_and_scored(command, tmp_path):
    """It has no pixel truth of ours, and its pictures are found through their masks' photoId."""
    assert command("generate", "--panoramas", "--out", "r3ds", "--rooms", 1, "--split", "validation").returncode == 0
    exact = uni3d.evaluate_panoramas(tmp_path / "r3ds").summary()
    [truth], [picture], [scene] = (tmp_path.glob(f"r3ds/{each}/*") for each in ("truth", "renderings/*", "scenes"))
    truth.unlink()
    picture.rename(picture.with_stem("0a1b"))
    document = json.loads(scene.read_text())
    for link in document["maskObjectAssignments"]:
        link["photoId"] = "0a1b"
    scene.write_text(json.dumps(document))
    scores = json.loads(command("evaluate", "r3ds", "--json").stdout)
    assert scores["iou_3d"] == pytest.approx(exact["iou_3d"], abs=0.1)
    assert scores["map"] > 10
    steps = ["--image-steps", 2, "--relation-steps", 2]
    trained = command("train", "--preset", "panorama-toy", "--data", "r3ds", "--start", "panorama", *steps)
    assert trained.returncode == 0, trained.stderr
    assert uni3d.understand_panorama(SAMPLE, tmp_path / "runs/panorama-toy/model.safetensors").room.objects


def test_layouts_of_real_panoramas(outside):
    folder, ious = outside("real/panoramas/zind"), []
    for name, true in json.loads((folder / "layouts.json").read_text()).items():
        found = understand(next(folder.glob(f"{name}*")), true["camera_height"]).room.layout
        ious.append(layout_iou(found, Layout(np.array(true["floor"]), true["height"]))[1])
    assert len(ious) == 11
    assert np.mean(ious) >= 0.65


def test_real_rooms_are_recovered_from_their_true_boundaries(outside):
    ious = []
    with zipfile.ZipFile(outside("real/panoramas/matterport_layouts.zip")) as archive:
        for name in [name for name in archive.namelist() if "label_data" in name and name.endswith(".json")][::12]:
            label = json.loads(archive.read(name))
            x, _, z = np.transpose([point["xyz"] for point in label["layoutPoints"]["points"]])
            true = Layout(np.c_[-z, -x], label["layoutHeight"])
            found = fit_layout(true_boundaries(true, label["cameraHeight"], 256)).layout
            ious.append(layout_iou(visible_part(found), visible_part(true))[1])
    assert np.mean(ious) >= 0.95
