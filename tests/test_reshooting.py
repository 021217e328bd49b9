from dataclasses import replace

import numpy as np
import pytest
import torch

from uni3d.data.catalogue import Stock
from uni3d.data.views import room_frames
from uni3d.geometry.camera import FRONT3D_CAMERA, floor_nearness
from uni3d.model.config import SMALL
from uni3d.model.dinov2 import dinov2_tokens
from uni3d.model.image_losses import ImageLossConfig, ImageTargets, batch_targets, image_targets, truth_maps
from uni3d.model.network import Uni3D
from uni3d.scene.records import FLOOR
from uni3d.training.image_stage import ImageStage, TokenCache
from uni3d.training.optimiser import Schedule
from uni3d.training.recipes import ADAPTED_RECIPE, SMALL_RECIPE
from uni3d.training.reshoot import FILM, aimed, draw_shot, refilm, reshoot
from uni3d.training.reshot_stage import ReshotStage
from uni3d.training.train import starting_model
from uni3d.training.trainer import Hardware, Trainer


@pytest.fixture(scope="module")
def hand_held():
    return next(room_frames(4, Stock(folder=None), lived_in=True, volumes=0))


def test_a_shots_floor_is_where_its_camera_says(hand_held, device):
    rng, count = np.random.default_rng(0), 16
    shots = [draw_shot(hand_held.picture.camera, rng) for _ in range(count)]
    maps = truth_maps(hand_held.image).to(device).expand(count, -1, -1, -1)
    pixels, maps = reshoot(255 * (maps[:, 1:2] == FLOOR).expand(-1, 3, -1, -1), maps, shots)
    assert len({shot.camera for shot in shots}) > count // 2
    for shot, picture, (_, classes, depth, room_classes, room_depth) in zip(
        shots, pixels.cpu().numpy(), maps.cpu().numpy(), strict=True
    ):
        for floor, values in ((classes == FLOOR, depth), (room_classes == FLOOR, room_depth)):
            assert abs(values * floor_nearness(shot.camera) - 1)[floor].max() < 0.015
        assert ((picture[0] > 127) == (classes == FLOOR)).mean() > 0.99


def test_no_shot_looks_past_the_picture(hand_held):
    rng = np.random.default_rng(1)
    for _ in range(300):
        corners = draw_shot(hand_held.picture.camera, rng).to_old @ [[-1, -1, 1, 1], [-1, 1, -1, 1], [1, 1, 1, 1]]
        assert abs(corners[:2] / corners[2]).max() < 1 + 1e-9


def test_a_mirror_alone_flips_the_picture_and_keeps_the_benchmarks_camera(frame):
    shot, maps = aimed(FRONT3D_CAMERA, 1, (0, 0, 0), mirror=True), truth_maps(frame.image)[None]
    pixels = torch.tensor(frame.picture.pixels).permute(2, 0, 1)[None].float()
    new_pixels, new_maps = reshoot(pixels, maps, [shot])
    assert shot.camera == FRONT3D_CAMERA
    torch.testing.assert_close(new_maps, maps.flip(3))
    torch.testing.assert_close(refilm(new_pixels, torch.zeros(1, FILM)), pixels.flip(3), atol=0.05, rtol=0)


@pytest.mark.parametrize("config", [ImageLossConfig(), SMALL_RECIPE.image_loss], ids=["points", "cells"])
def test_a_batchs_targets_are_those_of_its_pictures(frame, hand_held, config, device):
    images = [frame.image, hand_held.image, replace(frame.image, classes=0 * frame.image.classes)]
    together = batch_targets(torch.stack([truth_maps(each) for each in images]).to(device), config, [0, 1, 2])
    apart = ImageTargets.stack([image_targets(each, config, seed=seed) for seed, each in enumerate(images)], device)
    torch.testing.assert_close(vars(together), vars(apart), atol=2e-3, rtol=0)


def test_unchanged_frames_cost_the_same_in_both_stages(files, model, tmp_path):
    given = model.image, [], files, SMALL_RECIPE.image_loss
    expected = ImageStage(*given, TokenCache(tmp_path)).validate()
    assert ReshotStage(*given).validate() == pytest.approx(expected, rel=0.01)


def test_new_adapters_change_nothing_and_then_all_learn(files, device, tmp_path):
    network = Uni3D(ADAPTED_RECIPE.model).image.to(device)
    pixels = torch.rand(1, 3, 64, 64, device=device) * 255
    published = dinov2_tokens(pixels)
    torch.testing.assert_close(network.backbone.tokens(pixels), published)
    stage = ReshotStage(network, files, [], ADAPTED_RECIPE.image_loss)
    precision = "bf16" if device == "cuda" else "no"
    trainer = Trainer(stage, Schedule(100, 2, 2e-3, warm_up=1), tmp_path / "unused.pt", hardware=Hardware(precision))
    examples = list(trainer.examples(0))
    losses = [sum(trainer.learn(examples).values()) for _ in range(5)]
    assert losses[-1] < 0.95 * losses[0]
    assert all(weight.grad.any() for weight in network.backbone.adapters.parameters())
    assert not torch.allclose(network.backbone.tokens(pixels), published, atol=1e-3)
    assert torch.equal(dinov2_tokens(pixels), published)


def test_a_start_keeps_its_adapters_or_gains_them():
    adapted = starting_model(ADAPTED_RECIPE, Uni3D(SMALL))
    assert adapted.config == ADAPTED_RECIPE.model
    torch.testing.assert_close(starting_model(SMALL_RECIPE, adapted).state_dict(), adapted.state_dict())
