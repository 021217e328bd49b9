import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import uni3d
from uni3d.basics.files import InputError
from uni3d.data.folders import find_frames
from uni3d.data.matterport import Helps, intrinsics_file, matterport_name
from uni3d.data.volume_cache import VolumeCache
from uni3d.geometry.grid import centred_mask, frustum_mask, to_index
from uni3d.model.sparse import Sites
from uni3d.model.volume_losses import VolumeLossConfig, VolumeTargets, read_resized
from uni3d.scene.volume_files import write_array, write_volume
from uni3d.training.recipes import PAPER_RECIPE
from uni3d.training.train import training_frames


@pytest.fixture
def listed(tmp_path):
    """Three houses of empty pictures, with a list for each split."""
    (tmp_path / "meta").mkdir()
    for split in ("train", "val", "test"):
        (tmp_path / "data" / split).mkdir(parents=True)
        for number in ("0001", "0002"):
            (tmp_path / "data" / split / f"rgb_{number}.png").touch()
        entries = [{"scene_id": split, "image_id": "0002", "height": 240, "width": 320}]
        (tmp_path / "meta" / f"{split}_3d.json").write_text(json.dumps(entries), "utf-8-sig")
    return tmp_path


def test_split_lists_choose_the_frames(listed):
    assert len(find_frames(listed)) == 6
    assert [file.name for file in find_frames(listed, listed / "meta/test_3d.json")] == ["test/0002"]
    assert [[file.name for file in each] for each in training_frames(PAPER_RECIPE, listed)] == [
        ["train/0002"],
        ["val/0002"],
    ]
    with pytest.raises(InputError, match=r"test.rgb_0002\.png: the file is empty.*github.com/xheon"):
        uni3d.evaluate(listed)


def test_a_list_that_does_not_fit_is_named(listed):
    (listed / "data/test/rgb_0002.png").unlink()
    with pytest.raises(InputError, match=r"test_3d\.json: 1 of its 1 frames.*test/0002.*github.com"):
        find_frames(listed, "test")
    (listed / "meta/train_3d.json").write_text('[{"scene": 1}]')
    with pytest.raises(InputError, match=r"train_3d\.json.*scene_id"):
        find_frames(listed, "train")
    (listed / "meta/train_3d.json").unlink()
    with pytest.raises(InputError, match="no list for the split 'train'"):  # never the test frames instead
        training_frames(PAPER_RECIPE, listed)


@pytest.mark.parametrize(
    "name", ["depth_0000.exr", "segmap_0000.mapped.npz", "geometry_0000.npz", "weighting_0000.npz"]
)
@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_a_bad_file_is_named_with_its_source(files, tmp_path, name, fault):
    house = shutil.copytree(files[0].house, tmp_path / "house", ignore=shutil.ignore_patterns("frame_*"))
    (house / name).unlink() if fault == "missing" else os.truncate(house / name, 200)
    with pytest.raises(InputError, match=f"{name}: .*github.com/xheon"):
        VolumeCache(tmp_path / "cache").build(find_frames(house))


def test_the_cache_follows_its_source_and_mends_itself(files, frame, tmp_path):
    house = shutil.copytree(files[0].house, tmp_path / "house", ignore=shutil.ignore_patterns("frame_*"))
    [file], cache = find_frames(house), VolumeCache(tmp_path / "cache")
    cache.build([file])
    os.truncate(cache.entry(file), 1000)
    assert (cache.read(file).volume.coords == frame.volume.coords).all()
    write_array(house / "weighting_0000.npz", np.full((256,) * 3, 7, np.int16))
    assert (cache.read(file).volume.weights == 7).all()


@pytest.mark.parametrize("benchmark", ["front3d", "matterport"])
def test_cached_targets_equal_the_dense_definition(outside, benchmark, tmp_path):
    file, cache = find_frames(outside(f"real/{benchmark}"))[0], VolumeCache(tmp_path)
    cache.build([file])
    targets = VolumeTargets.of([cache.read(file).volume], VolumeLossConfig())
    distance, labels, weights = (torch.from_numpy(np.load(path)["data"]).float() for path in file.files.volume_paths())
    if benchmark == "front3d":
        distance, labels, weights = (grid.flip(-3, -2) for grid in (distance, labels, weights))
    assert torch.equal(targets.distance[0], distance.abs())
    assert torch.equal(targets.weights[0].float(), weights)
    thing = labels[1][(labels[0] > 0) & (labels[0] < 10)].max()
    masks = torch.stack([(labels[1] == thing) & (labels[0] < 10), labels[0] == 10]).float()
    for level, below, pooling in ((1, 6, (4, 2, 1)), (2, 8, (8, 4, 2))):
        field, weight = F.interpolate(
            torch.stack([distance.abs(), weights])[None], 256 >> level, mode="trilinear", align_corners=True
        )[0]
        sites = Sites.of(torch.ones(1, *field.shape).nonzero(), 1)
        clear = (field.flatten() - below).abs() > 1e-3  # nearer than that, float32 rounding decides
        assert torch.equal(targets.occupied(level, sites)[clear], field.flatten()[clear] < below)
        torch.testing.assert_close(
            read_resized(targets.weights, sites.coords, level), weight.flatten(), atol=1e-2, rtol=0
        )
        ours = targets.masks(level, sites, torch.tensor([[int(thing), -10]]))
        assert torch.equal(ours.T, F.max_pool3d(masks, *pooling).flatten(1) > 0)


def test_the_real_matterport_frame_lines_up(outside):
    [file] = find_frames(outside("real/matterport"))
    frame = file.read()
    camera, stored, depth = frame.picture.camera, frame.volume.frustum, frame.image.depth
    assert (centred_mask(camera) & stored).sum() / (centred_mask(camera) | stored).sum() > 0.98
    volume = frame.volume.on_grid((0, 0, 0))
    voxels = np.rint(to_index(camera.unproject(depth)[(depth > 0.4) & (depth < 5.9)])).astype(int)
    assert np.median(volume.dense(volume.distance, 12)[*voxels.T]) < 3.5
    assert uni3d.evaluate_predictions(file.house, file.house).rows()["all"] == pytest.approx(
        dict.fromkeys(["prq", "rsq", "rrq", "pq", "sq", "rq", "dpq_0.1", "dpq"], 100) | {"rmse": 0}
    )


@pytest.fixture(scope="module")
def matterport(frame, tmp_path_factory):
    """The generated frame in Matterport3D's layout, with BUOL's two files."""
    root, camera = tmp_path_factory.mktemp("matterport"), frame.picture.camera
    name, extra, mask = (
        matterport_name(root / each / "house", "spot_1_4") for each in ("data", "depth_gen", "room_mask")
    )
    write_volume(name, frame.volume, flipped=False)
    signed = -frame.volume.dense(frame.volume.distance, 12)
    np.savez_compressed(name.path("geometry"), data=signed, mask=~frustum_mask(camera))
    write_array(name.path("segmap", ".mapped.npz"), np.dstack([frame.image.classes, *[frame.image.instances] * 2]))
    np.save(intrinsics_file(name), [[camera.fx, 0, camera.cx, 0], [0, camera.fy, camera.cy, 0], *np.eye(4)[2:]])
    for path, values in {
        name.path("i", ".jpg"): frame.picture.pixels,
        name.path("d", ".png"): (frame.image.depth * 4000).astype(np.uint16),
        extra.path("d", ".png"): np.full((240, 320), 8000, np.uint16),
        mask.path("rm", ".png"): 255 * (np.indices((240, 320))[1] < 100).astype(np.uint8),
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(path)
    (root / "test.json").write_text('[{"scene_id": "house", "image_id": "spot_1_4"}]')
    return root


def test_the_helps_are_off_unless_asked_for(matterport, frame, files):
    [file] = find_frames(matterport, "test")
    plain, helped = file.read(), replace(file, helps=Helps(True, True)).read(with_volume=False)
    assert (plain.room_mask, plain.image.depth) == (None, pytest.approx(frame.image.depth, abs=3e-4))
    assert np.array_equal(plain.volume.distance, frame.volume.distance)
    assert (helped.room_mask.sum(), helped.image.depth.mean()) == (24_000, 2)
    with pytest.raises(InputError, match="only Matterport3D has room_mask"):
        find_frames(files[0].house, helps=Helps(room_mask=True))


def test_a_score_names_its_helps(matterport, model, command):
    plain = uni3d.evaluate(matterport, model, true_depth=True).summary()
    masked = json.loads(command("evaluate", matterport, "--room-mask", "--true-depth", "--json").stdout)
    assert (plain["protocol"], plain["split"], plain["helps"]) == ("matterport", "test", ["true_depth"])
    assert masked["helps"] == ["room_mask", "true_depth"]
    assert masked["lifted_2d"]["prq"] < plain["lifted_2d"]["prq"] - 5  # our mask hides two thirds of the room


def test_a_prediction_may_not_leave_frames_out(files, tmp_path):
    for house in ("a", "b"):
        shutil.copytree(files[0].house, tmp_path / "truth" / house, ignore=shutil.ignore_patterns("frame_*"))
    shutil.copytree(tmp_path / "truth", tmp_path / "mine", ignore=shutil.ignore_patterns("geometry_*"))
    summary = uni3d.evaluate_predictions(tmp_path / "truth", tmp_path / "mine").summary()
    assert (summary["pq"], summary["frames"], summary["frames_2d"], "prq" in summary) == (100, 0, 2, False)
    (tmp_path / "mine/b/segmap_0000.mapped.npz").unlink()
    with pytest.raises(InputError, match=r"b.segmap_0000"):
        uni3d.evaluate_predictions(tmp_path / "truth", tmp_path / "mine")
