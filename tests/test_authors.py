"""Opening the authors' files, and the rules of theirs that the parity case does not reach."""

import argparse
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

import uni3d
from uni3d.basics.files import InputError
from uni3d.geometry.camera import FRONT3D_CAMERA, Camera
from uni3d.model.authors import authors_name
from uni3d.model.backprojection import BackProjection
from uni3d.model.config import PAPER, ModelConfig
from uni3d.model.network import Uni3D
from uni3d.model.segmentation import assign_pixels
from uni3d.model.segments import assign_voxels
from uni3d.model.sparse import Sites, SparseTensor
from uni3d.model.weights import save_model
from uni3d.scene.records import WALL, Picture
from uni3d.use.lenses import network_picture


@pytest.fixture(scope="module")
def wall_finder():
    """An image network whose every query says: all is wall, 2.5 m away."""
    torch.manual_seed(0)
    network = Uni3D(ModelConfig(PAPER.image, None)).requires_grad_(False).eval()
    pixels, queries = network.image.pixel_decoder, network.image.decoder
    for layer in (queries.class_embed, queries.segment.output, pixels.mask_features, pixels.depth_features):
        layer.weight.zero_()
        layer.bias.fill_(0.1)
    queries.class_embed.bias[WALL] = 9
    queries.depth.output.bias.fill_(torch.tensor(0.1).logit() / 25.6)
    return network


@pytest.fixture
def weights(wall_finder):
    return {authors_name(name): weight for name, weight in wall_finder.state_dict().items()}


def test_an_image_only_file_loads_beside_any_trainer_state(weights, tmp_path):
    state = {
        "optimizer": {"state": {0: {"step": torch.ones(1)}}},
        "best": np.float64(1),
        "more": [argparse.Namespace(a=1), tmp_path],
    }
    torch.save({"model": weights | {"criterion.empty_weight": torch.ones(14)}, "trainer": state}, tmp_path / "a.pth")
    model = uni3d.load(tmp_path / "a.pth")
    assert model.volume is None
    assert uni3d.load(save_model(model, tmp_path / "a.safetensors")).config == model.config


def test_a_file_cannot_run_code(weights, trap, tmp_path):
    torch.save({"model": weights, "trainer": trap}, tmp_path / "a.pth")
    with pytest.raises(InputError, match=r"a\.pth: holds more than data"):
        uni3d.load(tmp_path / "a.pth")
    assert not trap.path.exists()


def test_every_key_is_accounted_for(weights, tmp_path):
    key = "sem_seg_head.predictor.depth_embed.layers.2.bias"
    for fault, changed in {
        f"missing.*{key}": {name: weight for name, weight in weights.items() if name != key},
        "unknown.*extra.weight": weights | {"extra.weight": torch.ones(1)},
        f"misshapen.*{key}": weights | {key: torch.ones(3)},
        "missing.*completion": weights | {"completion.geometry_head.3.bias": torch.ones(1, 1)},
    }.items():
        torch.save({"model": changed}, tmp_path / "a.pth")
        with pytest.raises(InputError, match=f"a.pth: .*{fault}.*github.com/mlpc-ucsd"):
            uni3d.load(tmp_path / "a.pth")
    os.truncate(tmp_path / "a.pth", 10**6)
    with pytest.raises(InputError, match=r"a\.pth: .*download it again"):
        uni3d.load(tmp_path / "a.pth")


@pytest.mark.parametrize(("size", "fov"), [((640, 480), 90), ((1000, 750), 45), ((600, 900), 50)])
def test_a_photo_is_resampled_to_the_authors_camera(size, fov):
    camera, point = Camera.from_fov(*size, fov), np.array([0.5, -0.3, 2.0])
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    column, row = np.rint(camera.project(point)).astype(int)
    pixels[row - 8 : row + 9, column - 8 : column + 9] = 255
    picture, real = network_picture(Picture(pixels, camera), PAPER.image)
    spot = np.argwhere(real & (picture.pixels[..., 0] > 127)).mean(0)[::-1]
    assert spot == pytest.approx(FRONT3D_CAMERA.project(point), abs=0.7)


@pytest.mark.parametrize("fov", [45, 90])
def test_the_result_is_in_the_photos_own_view(wall_finder, fov, tmp_path):
    scene = uni3d.reconstruct(np.zeros((480, 640, 3), np.uint8), wall_finder, fov=fov)
    assert scene.depth[240, 320] == pytest.approx(2.5, abs=0.01)
    assert (
        (scene.depth[20, 20] == 0)
        == any("of the picture is left out" in note for note in scene.warnings)
        == (fov == 90)
    )
    half_width = scene.room.surfaces["wall"].vertices[:, 1].max()
    assert half_width == pytest.approx(2.5 * np.tan(np.radians(min(fov, 60) / 2)), abs=0.08)
    assert len(list(scene.save(tmp_path / "scene").glob("[!.]*"))) == 5


def test_a_query_that_loses_a_fifth_of_its_mask_is_skipped():
    logits = torch.tensor([[9.0] * 10, [-9] * 10, [-9] * 9 + [5]])[:, None]
    logits[0, 0, 9] = -9
    classes, scores = torch.tensor([3, 4, WALL]), torch.tensor([0.9, 0.99, 0.9])
    logits[1, 0, :1] = 9
    assert assign_pixels(classes, scores, logits, 0.8)[0].tolist() == [1] + [0] * 8 + [2]
    logits[1, 0, :2] = 9  # the chair keeps 7 of its 9 pixels, and they go to the wall
    assert assign_pixels(classes, scores, logits, 0.8)[0].tolist() == [1, 1] + [2] * 8


def test_class_zero_takes_no_voxels():
    classes = torch.tensor([0, 3])
    voxel_ids, query_ids = assign_voxels(torch.tensor([[9.0, 1]]), torch.zeros(1), classes, 0.9 * (classes > 0))
    assert (voxel_ids.tolist(), query_ids.tolist()) == ([1], [0, 1])


def test_only_depths_from_near_to_far_are_lifted():
    depths = torch.zeros(1, 1, 120, 160)
    depths[0, 0, 60, :160:40] = torch.tensor([0.399, 0.4, 6.0, 6.001])
    lifted = BackProjection(PAPER.image, PAPER.volume).lift_level(depths, [FRONT3D_CAMERA], 0)
    assert (lifted.pixel.unique() % 160).tolist() == [40, 80]
    assert len(lifted.sites) == 14


def test_sites_outside_the_grid_are_never_kept():
    unet = Uni3D(replace(PAPER, image=replace(PAPER.image, decoder_layers=1))).volume.unet
    torch.nn.init.constant_(unet.occupancy[1].bias, 99)
    sites = Sites.of(torch.tensor([(0, -1, 5, 5), (0, 0, 5, 5), (0, 127, 5, 5), (0, 5, 128, 5)]), 1)
    kept, logits = unet.prune(1, SparseTensor(sites, torch.zeros(4, 32)), None)
    assert kept.sites.coords[:, 1].tolist() == logits.sites.coords[:, 1].tolist() == [0, 127]
