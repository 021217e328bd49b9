from dataclasses import replace

import pytest
import torch
from torch import nn

from uni3d.basics.files import InputError
from uni3d.data.folders import find_frames
from uni3d.data.front3d import write_frame
from uni3d.data.generated import save_generated
from uni3d.model.config import PAPER, SMALL
from uni3d.model.image_losses import ImageLossConfig
from uni3d.model.network import Uni3D
from uni3d.model.volume_losses import VolumeLossConfig
from uni3d.training.image_stage import ImageStage, TokenCache
from uni3d.training.optimiser import Schedule
from uni3d.training.recipes import SMALL_RECIPE
from uni3d.training.trainer import Trainer
from uni3d.training.volume_stage import VolumeStage


class Regression:
    def __init__(self, poisoned=(), stop_at=None):
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1))
        self.x, self.stop_at = torch.randn(20, 8), stop_at
        self.x[list(poisoned)] = torch.nan
        self.names = [f"case{i}" for i in range(20)]

    def losses(self, examples, rng, progress):
        if self.stop_at is not None and progress >= self.stop_at:
            raise KeyboardInterrupt
        return {"error": (self.network(self.x[examples]) - rng.normal()).square().mean()}

    def validate(self):
        return {}


SCHEDULE = Schedule(steps=30, batch=2, rate=0.01, warm_up=3, report_every=10)


def test_a_resumed_run_equals_a_whole_one(tmp_path):
    whole, resumed = Regression(), Regression()
    Trainer(whole, SCHEDULE, tmp_path / "whole.pt").run()
    with pytest.raises(KeyboardInterrupt):
        Trainer(Regression(stop_at=0.55), SCHEDULE, tmp_path / "cut.pt").run()
    history = Trainer(resumed, SCHEDULE, tmp_path / "cut.pt").run()
    torch.testing.assert_close(resumed.network.state_dict(), whole.network.state_dict(), atol=0, rtol=0)
    assert [row["step"] for row in history] == [10, 20, 30]
    assert (tmp_path / "cut.png").exists()


def test_a_bad_sample_is_skipped_and_named(tmp_path, capsys):
    task = Regression(poisoned=[7])
    Trainer(task, SCHEDULE, tmp_path / "a.pt").run()
    assert "case7" in capsys.readouterr().err
    assert all(weight.isfinite().all() for weight in task.network.parameters())
    with pytest.raises(InputError, match="no finite loss on case"):
        Trainer(Regression(poisoned=range(20)), SCHEDULE, tmp_path / "b.pt").run()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_checkpoint_cannot_run_code(tmp_path):
    torch.save({"format_version": 1, "network": Trap(tmp_path / "sprung")}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"a\.pt"):
        Trainer(Regression(), SCHEDULE, tmp_path / "a.pt")
    assert not (tmp_path / "sprung").exists()


@pytest.fixture(scope="module")
def files(frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    save_generated(folder / "frame_0000.npz", frame)
    write_frame(folder, frame)
    return find_frames(folder)


def totals(task, steps, batch, folder):
    trainer = Trainer(task, Schedule(100, batch, 2e-3, warm_up=1), folder / "unused.pt")
    return [sum(trainer.learn(list(range(batch))).values()) for _ in range(steps)]


def test_both_stages_learn_from_both_layouts(files, model, device, tmp_path):
    fresh, cache, recipe = Uni3D(SMALL).to(device), TokenCache(tmp_path), SMALL_RECIPE
    losses = totals(ImageStage(fresh.image, files, [], recipe.image_loss, cache), 8, 2, tmp_path)
    assert losses[-1] < 0.9 * losses[0]
    fresh.image.load_state_dict(model.image.state_dict())
    losses = totals(
        VolumeStage(fresh, files, [], (recipe.image_loss, recipe.volume_loss), cache, 1, 0.7), 4, 2, tmp_path
    )
    assert losses[-1] < 0.9 * losses[0]
    assert all(weight.grad is not None for weight in fresh.volume.parameters())
    torch.testing.assert_close(fresh.image.cpu().state_dict(), model.image.state_dict(), atol=0, rtol=0)


def test_the_papers_parts_all_get_gradients(files, tmp_path):
    """The paper's wiring and losses, made narrow so that the test is quick."""
    image = replace(
        PAPER.image,
        width=32,
        feature_width=32,
        norm_groups=4,
        encoder_layers=1,
        decoder_layers=3,
        queries=12,
        keep_score=0,
        keep_overlap=0,
    )
    volume = replace(PAPER.volume, input_width=4, encoder_widths=(4,) * 5, decoder_widths=(4,) * 5)
    network, cache = Uni3D(replace(PAPER, image=image, volume=volume)), TokenCache(tmp_path)
    nn.init.normal_(network.image.decoder.depth.output.weight, std=0.01)
    totals(ImageStage(network.image, files, [], ImageLossConfig(points=500), cache), 2, 1, tmp_path)
    with torch.no_grad():  # every query becomes a wall at 2.5 m, so that there is something to lift
        network.image.decoder.class_embed.bias[10] = 9
        network.image.decoder.segment.output.bias.fill_(1)
        network.image.pixel_decoder.mask_features.bias.fill_(1)
        network.image.decoder.depth.output.bias.fill_(-2.2 / 32 / 10)
        network.image.pixel_decoder.depth_features.bias.fill_(10)
        network.image.decoder.depth.output.weight.zero_()
    totals(
        VolumeStage(network, files, [], (ImageLossConfig(points=500), VolumeLossConfig()), cache, guided=1),
        1,
        1,
        tmp_path,
    )
    assert [name for name, weight in network.named_parameters() if weight.ndim > 1 and not weight.grad.any()] == []


def test_the_loss_is_finite_when_nothing_is_found_or_kept(files, tmp_path):
    untrained = Uni3D(SMALL)
    nn.init.constant_(untrained.volume.unet.occupancy[2].bias, -100)
    stage = VolumeStage(untrained, files, [], (SMALL_RECIPE.image_loss, SMALL_RECIPE.volume_loss), TokenCache(tmp_path))
    assert totals(stage, 1, 2, tmp_path)[0] > 0
