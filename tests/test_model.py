from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from uni3d.basics.files import InputError
from uni3d.geometry.camera import FRONT3D_CAMERA
from uni3d.model.backbones import PictureBatch
from uni3d.model.backprojection import authors_positions, lift, true_positions
from uni3d.model.config import SMALL
from uni3d.model.dinov2 import REPOSITORY, dinov2_tokens, normalise
from uni3d.model.image_losses import ImageLossConfig, ImageTargets, Totals, image_losses, image_targets
from uni3d.model.image_network import ImageNetwork
from uni3d.model.network import Uni3D
from uni3d.model.pixel_decoder import sample_levels
from uni3d.model.sampling_kernel import TunedSampler
from uni3d.model.sparse import Sites, SparseTensor
from uni3d.model.unet import Block, DenseUp
from uni3d.model.volume_losses import VolumeLossConfig, VolumeTargets
from uni3d.model.weights import BUNDLED, load, save_model


def test_dinov2_equals_the_reference():
    from transformers import Dinov2Model

    pixels = torch.rand(1, 3, 64, 96) * 255
    shrunk = F.interpolate(normalise(pixels), (56, 84), mode="bilinear", antialias=True)
    with torch.no_grad():
        reference = Dinov2Model.from_pretrained(REPOSITORY).eval()(shrunk).last_hidden_state[:, 1:]
    torch.testing.assert_close(dinov2_tokens(pixels).flatten(1, 2)[..., -384:], reference, atol=1e-3, rtol=0)


@pytest.mark.parametrize("level", range(4))
def test_authors_lifting_fills_the_authors_voxels(outside, level):
    with np.load(outside("parity/multi_scale.npz")) as stored:
        depth = torch.from_numpy(stored["depth2d"]).reshape(1, 1, 120, 160)
        expected = stored[f"lift{256 >> level}.coords"]
    every = np.s_[:, :, :: 2**level, :: 2**level]
    positions = authors_positions(depth, FRONT3D_CAMERA, 2**level)
    sites = lift(positions[every], ((depth >= 0.4) & (depth <= 6))[every], 3 - level).sites
    ours, theirs = ({*map(tuple, coords[:, -3:].tolist())} for coords in (sites.coords, expected))
    assert len(ours & theirs) / len(ours | theirs) > 0.999


def test_the_first_pixel_wins_a_shared_voxel():
    positions = torch.tensor([(5.2, 5.2, 9.5), (5.7, 5.7, 10.25)]).view(1, 1, 1, 2, 3)
    lifted = lift(positions, torch.ones(1, 1, 1, 2, dtype=torch.bool), truncation=1)
    assert lifted.sites.coords[:, 3].tolist() == [8, 9, 10, 11]
    assert (lifted.pixel.tolist(), lifted.step.tolist()) == ([0, 0, 0, 1], [-1, 0, 1, 1])


def test_lifted_true_depth_lies_on_the_true_surface(frame):
    voxels = (
        true_positions(torch.from_numpy(frame.image.depth), frame.picture.camera)[10:-10, 10:-10].long().flatten(0, 1)
    )
    assert frame.volume.dense(frame.volume.distance, 12)[*voxels[voxels[:, 2] < 220].T].max() < 0.87


def test_dense_levels_equal_torchs_dense_layers():
    def weight(layer, size):
        return layer.kernel.view(size, size, size, *layer.kernel.shape[1:]).permute(4, 3, 2, 1, 0)

    dense, block, up = torch.randn(2, 3, 8, 8, 8), Block(3, 5, stride=2, dense=True), DenseUp(5, 2)
    x = SparseTensor.from_dense(dense, torch.ones(2, 8, 8, 8, dtype=torch.bool))
    body = F.instance_norm(F.conv3d(dense, weight(block.body[0], 3), None, 2, 1)).relu()
    body = F.instance_norm(F.conv3d(body, weight(block.body[3], 3), None, 1, 1))
    down = (body + F.conv3d(dense, weight(block.shortcut, 4), None, 2, 1)).relu()
    expected = F.instance_norm(F.conv_transpose3d(down, weight(up.conv, 4).transpose(0, 1), None, 2, 1)).relu()
    torch.testing.assert_close(up(block(x), x.sites).dense((8, 8, 8)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("level", "pooling"), [(1, (4, 2, 1)), (2, (8, 4, 2))])
def test_coarse_segment_targets_are_max_pooled(frame, level, pooling):
    targets, coords = VolumeTargets.of([frame.volume], VolumeLossConfig()), torch.randint(256 >> level, (20_000, 3))
    sites = Sites.of(F.pad(coords, (1, 0)), samples=1)
    expected = F.max_pool3d((targets.keys == -11).float(), *pooling)[*sites.coords.T] > 0
    assert expected.any()
    assert torch.equal(targets.masks(level, sites, torch.tensor([[-11]]))[:, 0], expected)


def test_a_batch_gives_what_its_pictures_give_alone(model, frame):
    pictures = [frame.picture, replace(frame.picture, pixels=frame.picture.pixels[:, ::-1].copy())]
    cameras = [picture.camera for picture in pictures]
    with torch.no_grad():
        together = model.volume(*model.see(PictureBatch.of(pictures)), cameras).distance
        alone = model.volume(*model.see(PictureBatch.of(pictures[1:])), cameras[1:]).distance
    first, second = ((each.map(lambda d: (d < 1).float()).dense((256,) * 3)[-1] > 0) for each in (together, alone))
    assert (first & second).sum() / (first | second).sum() > 0.99


@pytest.mark.parametrize("points", [None, 200])
@pytest.mark.parametrize("blank", ["depth", "classes"])
def test_image_losses_stay_finite_without_depth_or_segments(frame, points, blank):
    config, network = ImageLossConfig(points=points), ImageNetwork(SMALL.image)
    image = replace(frame.image, layout_depth=None, **{blank: 0 * getattr(frame.image, blank)})
    losses = image_losses(
        network(PictureBatch.of([frame.picture])),
        ImageTargets.stack([image_targets(image, config)]),
        config,
        Totals(1, 3),
    )
    sum(losses.values()).backward()
    assert losses["depth"] < 1e-3
    assert all(weight.grad.isfinite().all() for weight in network.parameters() if weight.grad is not None)


def with_occupancy(model, bias, budget):
    changed = Uni3D(model.config.changed(voxel_budget=budget)).eval()
    changed.load_state_dict(model.state_dict())
    for head in changed.volume.unet.occupancy:
        torch.nn.init.constant_(list(head.modules())[-1].bias, bias)
    return changed


def test_the_budget_holds_when_everything_looks_occupied(model, frame):
    assert len(with_occupancy(model, 1e4, (5000, 2000, 1000)).predict(frame.picture).volume.coords) == 5000


def test_pruning_everything_gives_an_empty_scene(model, frame, tmp_path):
    from uni3d import reconstruct

    scene = reconstruct(frame.picture.pixels, with_occupancy(model, -1e4, SMALL.volume.voxel_budget), camera="front3d")
    assert (scene.room.meshes(), scene.warnings[-1]) == ([], "no furniture was found")
    assert len(list(scene.save(tmp_path / "empty").glob("[!.]*"))) == 5


def test_weights_survive_a_round_trip(model, tmp_path):
    again = load(save_model(model, tmp_path / "copy.safetensors"), "cpu")
    assert again.config == model.config == SMALL.changed(adapter_rank=32)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert BUNDLED["small"].stat().st_size < 25e6


def test_bad_weights_are_named(tmp_path):
    with safe_open(BUNDLED["small"], "pt") as file:
        header = file.metadata()
    weights = load_file(BUNDLED["small"])
    save_file(weights, tmp_path / "newer", header | {"format_version": "2"})
    save_file(
        {name: value for name, value in weights.items() if "class_embed" not in name}, tmp_path / "partial", header
    )
    (tmp_path / "cut").write_bytes(BUNDLED["small"].read_bytes()[:100_000])
    torch.save(weights, tmp_path / "pickle")
    for name, cause in {
        "newer": "version 2",
        "partial": "class_embed",
        "cut": "cannot be read",
        "pickle": "not a Uni-3D model",
    }.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            load(tmp_path / name)


def test_the_tuned_sampler_equals_the_plain_one():
    sizes, shape = [(3, 4), (5, 7)], (6, 47, 2, 3)
    leaves = [
        each.requires_grad_() for each in (torch.randn(6, 47, 9), 9 * torch.rand(*shape, 2) - 2, torch.rand(shape))
    ]
    results, gradient = (
        [sample(*leaves, sizes) for sample in (TunedSampler.apply, sample_levels)],
        torch.randn(6, 47, 9),
    )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, gradient) for each in results), atol=1e-4, rtol=1e-4)
