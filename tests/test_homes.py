"""Photos of whole homes, in any shape, and the head that guesses their camera."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import uni3d
from uni3d.basics.files import InputError
from uni3d.data.catalogue import DEBIAN_FURNITURE
from uni3d.data.folders import find_frames
from uni3d.data.generated import SetPlan, generate
from uni3d.data.textures import read_textures
from uni3d.geometry.camera import floor_nearness
from uni3d.model.backbones import PictureBatch, camera_planes
from uni3d.model.camera_head import camera_code
from uni3d.model.network import Uni3D
from uni3d.model.segmentation import Segmentation
from uni3d.scene.records import FLOOR
from uni3d.training.recipes import TOY_RECIPE
from uni3d.training.train import starting_model

PLAN = SetPlan(rooms=4, views=3, volumes=1, lived_in=1, split="validation", homes=True, volumes_every=2)
PLAIN = replace(TOY_RECIPE, model=TOY_RECIPE.model.changed(camera_head=False, trunk_convolutions=False))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("homes"), PLAN, furniture=None)


@pytest.fixture(scope="module")
def frames(folder):
    return [file.read(with_volume=False) for file in find_frames(folder)]


def test_the_truth_fits_the_camera_in_every_shape(folder, frames):
    files = find_frames(folder)
    assert [file.has_volume() for file in files] == [True, *[False] * 5] * 2
    assert len({file.shape() for file in files}) > 1
    for file, frame in zip(files, frames, strict=True):
        assert frame.picture.pixels.shape[:2] == frame.image.depth.shape == file.shape()
        on_floor = (frame.image.depth * floor_nearness(frame.picture.camera))[frame.image.classes == FLOOR]
        assert np.allclose(on_floor, 1, atol=0.01)


def test_the_networks_floor_is_the_cameras_whether_told_or_guessed(frames):
    for camera in (frame.picture.camera for frame in frames):
        expected = torch.from_numpy(floor_nearness(camera.resized(camera.width // 4, camera.height // 4)))
        untold = camera_planes([replace(camera, tilt=None, above_floor=None)], camera_code([camera]))
        for planes, flag in ((camera_planes([camera]), 1), (untold, 0)):
            torch.testing.assert_close(planes[0, 0], expected)
            assert (planes[0, 4:] == flag).all()


def test_both_stages_train_on_mixed_shapes(folder, tmp_path):
    schedules = {
        name: replace(getattr(TOY_RECIPE, name), steps=1, batch=size)
        for name, size in (("image_schedule", 12), ("volume_schedule", 2))
    }
    trained = uni3d.train(replace(TOY_RECIPE, **schedules), folder, tmp_path / "run", "cpu", cache=tmp_path)
    assert trained.image.backbone.camera.head.weight.any()


def test_segmentations_survive_a_batch(model, frames):
    pictures = [frame.picture for frame in frames if frame.picture.camera.width == 320][:3]
    together = list(model.see(PictureBatch.of(pictures))[1])
    assert len({len(each.queries) for each in together}) > 1  # so some are padded
    for picture, own, again in zip(pictures, together, Segmentation.stack(together), strict=True):
        alone = model.see(PictureBatch.of([picture]))[1][0]
        assert torch.equal(own.queries, alone.queries)
        assert (own.owner == alone.owner).float().mean() > 0.999
        assert all(map(torch.equal, vars(own).values(), vars(again).values()))


def test_a_missing_focal_length_is_guessed_and_said(model, frames):
    widest = max(frames, key=lambda frame: max(frame.image.depth.shape) / frame.picture.camera.fx).picture
    guessed, typical = (uni3d.reconstruct(widest.pixels, each) for each in (model, Uni3D(PLAIN.model).image_only()))
    assert abs(guessed.camera.fov - widest.camera.fov) < abs(typical.camera.fov - widest.camera.fov)
    assert any(f"assumed a field of view of {guessed.camera.fov:.0f}°" in note for note in guessed.warnings)
    assert uni3d.reconstruct(widest.pixels, model, fov=50).camera.fov == pytest.approx(50)


def test_a_model_can_gain_the_new_parts_and_not_lose_them(model, frame):
    plain, batch = Uni3D(PLAIN.model), PictureBatch.of([frame.picture])
    grown = starting_model(TOY_RECIPE, plain)
    torch.testing.assert_close(grown.image(batch).features.mask, plain.image(batch).features.mask)
    with pytest.raises(InputError, match="camera_head"):
        starting_model(PLAIN, model)


def test_a_run_recorded_without_the_newer_fields_resumes(folder, tmp_path):
    uni3d.train(PLAIN.with_steps(1, 0), folder, tmp_path, "cpu", cache=tmp_path)
    newer = ("camera_head", "trunk_convolutions", "camera", "homes", "volumes_every")
    record = json.loads(
        (tmp_path / "recipe.json").read_text(),
        object_hook=lambda own: {key: own[key] for key in own if key not in newer},
    )
    (tmp_path / "recipe.json").write_text(json.dumps(record))
    uni3d.train(PLAIN.with_steps(2, 0), folder, tmp_path, "cpu", cache=tmp_path)
    assert torch.load(tmp_path / "image.pt")["step"] == 2
    with pytest.raises(InputError, match="another recipe"):
        uni3d.train(TOY_RECIPE.with_steps(3, 0), folder, tmp_path, "cpu", cache=tmp_path)


@pytest.mark.skipif(not DEBIAN_FURNITURE.exists(), reason="needs the package sweethome3d-furniture")
def test_validation_has_textures_of_its_own():
    train, validation = (
        {
            each.colour.tobytes()
            for family in read_textures(DEBIAN_FURNITURE, split).families.values()
            for each in family
        }
        for split in ("train", "validation")
    )
    assert len(train) > 2 * len(validation) > 60
    assert not train & validation
