import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import uni3d
from uni3d.basics.files import InputError
from uni3d.data.folders import find_frames
from uni3d.model.config import PAPER, SMALL
from uni3d.model.network import Uni3D
from uni3d.training.augment import augment
from uni3d.training.image_stage import ImageStage, TokenCache
from uni3d.training.optimiser import Schedule
from uni3d.training.recipes import MATTERPORT_RECIPE, PAPER_RECIPE, SMALL_RECIPE
from uni3d.training.train import starting_model
from uni3d.training.trainer import Hardware, Trainer
from uni3d.training.volume_stage import VolumeStage
from uni3d.use.ablations import VOLUME_ABLATIONS

SMALL_LOSSES = SMALL_RECIPE.image_loss, SMALL_RECIPE.volume_loss


def totals(task, steps, folder, schedule=None, precision=None):
    """The losses of some steps on one batch of all the task's frames."""
    schedule = replace(schedule or Schedule(100, 1, 2e-3, warm_up=1), batch=len(task.names))
    trainer = Trainer(task, schedule, folder / "unused.pt", hardware=Hardware(precision))
    examples = list(trainer.examples(0))
    return [sum(trainer.learn(examples).values()) for _ in range(steps)]


def on_bundled_image(model, **changes):
    return starting_model(replace(SMALL_RECIPE, model=SMALL.changed(**changes)), model.image_only())


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_both_stages_learn_from_both_layouts(files, model, device, precision, tmp_path):
    stage = ImageStage(Uni3D(SMALL).image.to(device), files, [], SMALL_LOSSES[0], TokenCache(tmp_path))
    losses = totals(stage, 8 if precision == "no" else 3, tmp_path, precision=precision)
    assert losses[-1] < 0.95 * losses[0]
    fresh = on_bundled_image(model).to(device)
    losses = totals(VolumeStage(fresh, files, [], *SMALL_LOSSES, tmp_path, 1, 0.7), 3, tmp_path, precision=precision)
    assert losses[-1] < 0.95 * losses[0]
    assert all(weight.grad.any() for weight in fresh.volume.parameters() if weight.ndim > 1)
    torch.testing.assert_close(fresh.image.cpu().state_dict(), model.image.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("recipe", [PAPER_RECIPE, MATTERPORT_RECIPE], ids=lambda recipe: recipe.data)
def test_the_papers_recipe_learns_on_a_real_frame(recipe, outside, tmp_path):
    """The weights are thrown away. The seeded checkpoint stands in for a trained image network."""
    frames, path = find_frames(outside(f"real/{recipe.data}"))[:1], tmp_path / "model.pth"
    flags = ["--single-scale"] * recipe.fine_tunes
    subprocess.run([sys.executable, outside("parity/make_checkpoint.py"), path, *flags], check=True)
    network = starting_model(recipe, uni3d.load(path, "cpu"))
    path.unlink()
    stage = VolumeStage(network, frames, [], recipe.image_loss, recipe.volume_loss, tmp_path)
    losses = totals(stage, 2, tmp_path, recipe.volume_schedule)
    assert losses[1] < losses[0]
    assert [
        name for name, weight in network.volume.named_parameters() if weight.ndim > 1 and not weight.grad.any()
    ] == []
    stage = ImageStage(network.image, frames, [], recipe.image_loss, TokenCache(tmp_path), recipe.crops)
    losses = totals(stage, 3, tmp_path, recipe.image_schedule)
    assert losses[-1] < losses[0]
    assert [
        name for name, weight in network.image.named_parameters() if weight.ndim > 1 and not weight.grad.any()
    ] == []


@pytest.mark.parametrize("bias", [-1e4, 1e4], ids=["all pruned", "all kept"])
def test_a_step_is_finite_and_bounded_whatever_is_kept(files, model, bias, tmp_path):
    network, kept = on_bundled_image(model, voxel_budget=(5000, 2000, 1000)), []
    for head in network.volume.unet.occupancy:
        nn.init.constant_(list(head.modules())[-1].bias, bias)
    network.volume.register_forward_hook(lambda _, __, completion: kept.extend(completion.distance.sites.counts))
    assert totals(VolumeStage(network, files, [], *SMALL_LOSSES, tmp_path), 1, tmp_path)[0] > 0
    assert kept == [5000 * (bias > 0)] * 2


def test_the_loss_is_finite_when_nothing_is_found(files, tmp_path):
    assert totals(VolumeStage(Uni3D(SMALL), files, [], *SMALL_LOSSES, tmp_path), 1, tmp_path)[0] > 0


def test_a_nan_that_reaches_the_matcher_names_its_frame(files, tmp_path, capsys):
    stage = ImageStage(Uni3D(SMALL).image, files, [], SMALL_LOSSES[0], TokenCache(tmp_path))
    trainer = Trainer(stage, Schedule(1, 2, 1e-3), tmp_path / "unused.pt")
    (_, good), (_, bad) = trainer.examples(0)
    bad[0].pixels.fill_(torch.nan)
    assert trainer.learn([("good", good), ("bad", bad)]) is None
    assert capsys.readouterr().err == "step 0: no finite loss on bad; skipped\n"
    assert trainer.learn([("good", good)] * 2)


def test_every_switch_changes_the_model():
    configs = [PAPER.changed(**each.changes) for name, each in VOLUME_ABLATIONS.items() if "cues" not in name]
    assert len(set(configs)) == 10
    for name, ablation in VOLUME_ABLATIONS.items():
        network = Uni3D(SMALL.changed(**ablation.changes)).volume
        assert len(network.unet.inputs) == 3 - any(word in name for word in ("class map", "distance", "2D features"))
        assert (network.segments.query_embed is not None) == ("learned" in name)
    assert not Uni3D(SMALL.changed(association=False)).image.decoder.association


def test_a_true_depth_model_asks_for_depth(model, frame):
    with pytest.raises(InputError, match="true depth"):
        on_bundled_image(model, true_depth=True).predict(frame.picture)


def test_a_start_must_fit_the_recipe(model):
    with pytest.raises(InputError, match="fine-tunes"):
        starting_model(MATTERPORT_RECIPE, None)
    with pytest.raises(InputError, match="multi_scale"):
        starting_model(replace(SMALL_RECIPE, model=SMALL.changed(multi_scale=False)), model)


@pytest.mark.parametrize("seed", range(8))
def test_augmentation_moves_everything_together(frame, seed):
    square = np.zeros((240, 320), np.uint8)
    square[90:150, 110:190] = 1  # off centre, and in every crop
    depth = np.where(square, 2, np.linspace(0.5, 8, 320)).astype(np.float32)
    depth[:5] = 0
    picture = replace(frame.picture, pixels=np.dstack([square * 255] * 3))
    image = replace(frame.image, depth=depth, classes=10 - 7 * square, instances=square)
    view = augment(replace(frame, picture=picture, image=image), np.random.default_rng(seed))
    chair, filled, brightness = view.image.classes == 3, view.image.classes > 0, view.picture.pixels.mean(2)
    assert view.picture.pixels.shape == (240, 240, 3)
    assert ((brightness > 80) != chair)[filled].mean() < 0.01
    assert not view.image.depth[~filled].any()
    if not (chair[[0, -1]].any() or chair[:, [0, -1]].any()):  # whole, so its size tells the zoom
        assert view.image.depth[chair].mean() * chair.any(1).sum() == pytest.approx(2 * 60, rel=0.04)
