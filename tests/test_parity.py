"""Our paper model against what the authors' code computed from a checkpoint of seeded numbers."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import uni3d
from uni3d.data.front3d import read_frame
from uni3d.model.backbones import PictureBatch
from uni3d.model.config import PAPER, PAPER_SINGLE_SCALE
from uni3d.model.dual_decoder import NO_OBJECT
from uni3d.model.segmentation import segment_ids
from uni3d.scene.volume_files import FrameName, read_volume


@pytest.fixture(scope="module", params=["multi_scale", "single_scale"])
def case(request, outside, house, tmp_path_factory):
    path, flags = tmp_path_factory.mktemp("authors") / "model.pth", ["--single-scale"] * ("single" in request.param)
    subprocess.run([sys.executable, outside("parity/make_checkpoint.py"), path, *flags], check=True)
    model, picture = uni3d.load(path, "cpu"), read_frame(house, "0004", with_volume=False).picture
    assert model.config == (PAPER_SINGLE_SCALE if flags else PAPER)
    stored = dict(np.load(outside("parity/multi_scale.npz")))  # the image network is the same in both
    stored |= dict(np.load(outside(f"parity/{request.param}.npz")))
    output, [found] = model.see(PictureBatch.of([picture]))
    yield SimpleNamespace(path=path, model=model, picture=picture, stored=stored, output=output, found=found)
    path.unlink()


def close(ours, theirs, tolerance):
    np.testing.assert_allclose(ours.detach().numpy()[: len(theirs)], theirs, atol=tolerance, rtol=0)


def shared_rows(ours, theirs):
    """The IoU of two lists of sites, and the rows of each that the other has too."""
    ours, theirs = (np.asarray(each, np.int64)[:, -3:] @ [2**20, 2**10, 1] for each in (ours, theirs))
    both, our_rows, their_rows = np.intersect1d(ours, theirs, return_indices=True)
    return len(both) / (len(ours) + len(theirs) - len(both)), our_rows, their_rows


def sparse_error(tensor, stored, name, step):
    """The median error at the stored rows, once the sites have been found equal."""
    assert shared_rows(tensor.sites.coords, stored[f"{name}.coords"])[0] >= 0.995, name
    _, ours, theirs = shared_rows(tensor.sites.coords, stored[f"{name}.coords"][::step])
    values = stored[f"{name}.values"][theirs]
    return np.median(abs(tensor.features[ours, : values.shape[1]].numpy() - values))


@torch.no_grad()
def test_image_network(case):
    stored, features, last = case.stored, case.output.features, case.output.predictions[-1]
    maps = case.model.image.backbone(PictureBatch.of([case.picture])).maps
    names = ("res2", "res3", "res4", "res5", "F1", "F2", "F3", "mask_features", "depth_features")
    for name, ours in zip(names, (*maps, *features.levels, features.mask, features.depth), strict=True):
        close(ours[0], stored[name], 1e-4)
    close(case.output.mask_logits(last.mask_kernels)[0], stored["mask_logits"], 1e-2)
    close(case.output.depths(last.depth_kernels, last.class_logits.argmax(2))[0], stored["depths"], 1e-2)
    close(last.class_logits[0], stored["class_logits"], 0.05)
    close(last.queries[0], stored["segment_queries"], 0.05)


def test_2d_inference(case):
    found, ids = case.found, segment_ids(case.found.classes, case.found.owns_pixels())
    assert (found.per_pixel(ids).numpy() == case.stored["panoptic2d"]).all()
    pairs = {(i, c) for i, c in zip(ids.tolist(), found.classes.tolist(), strict=True) if i}
    assert sorted(pairs) == [*map(tuple, case.stored["panoptic2d_classes"].tolist())]
    close(found.depth, case.stored["depth2d"], 1e-2)
    close(found.class_map(), case.stored["class_map"], 1e-2)


def stored_segmentation(case):
    """The authors' own 2D result, since seeded weights magnify the least difference in it."""
    scores, classes = torch.from_numpy(case.stored["class_logits"]).softmax(1).max(1)
    kept = ((classes != NO_OBJECT) & (scores > 0.8)).nonzero()[:, 0]
    depth = torch.from_numpy(case.stored["depth2d"])
    found = replace(case.found, queries=kept, classes=classes[kept], scores=scores[kept], depth=depth)
    class_map = torch.from_numpy(case.stored["class_map"])[None]
    return found, SimpleNamespace(depth=depth[None], layout_depth=None, class_map=lambda: class_map)


@torch.no_grad()
def test_3d_network(case):
    network, stored, cameras = case.model.volume, case.stored, [case.picture.camera]
    found, as_batch = stored_segmentation(case)
    lifted = network.backprojection(case.output.features, as_batch, cameras)
    joined = lifted.inputs[0].map(lambda _: torch.cat([each.features for each in lifted.inputs], dim=1))
    assert sparse_error(joined, stored, "lift256", 256) < 1e-4
    for side, level in zip((128, 64, 32), lifted.levels, strict=False):
        assert sparse_error(level, stored, f"lift{side}", 16) < 1e-4
    completion, queries = network.unet(lifted, cameras), torch.from_numpy(stored["segment_queries"])[None]
    coarse = completion.occupancy[2]
    assert len(coarse.sites) == np.isfinite(stored["occupancy64"]).sum()
    close(coarse.features[:, 0], stored["occupancy64"][*coarse.sites.coords[:, 1:].T], 0.01)
    for level in (1, 0):
        assert sparse_error(completion.occupancy[level], stored, f"occupancy{256 >> level}", 16) <= 0.01
    volume, segments = network.label(completion, queries, found, cameras[0])
    iou, ours, theirs = shared_rows(volume.coords, stored["distance.coords"])
    assert iou >= 0.995
    assert abs(volume.distance[ours] - stored["distance.values"][theirs, 0]).mean() <= 0.01
    assert (volume.instances[ours] == stored["segment_ids"][theirs]).mean() >= 0.995
    assert [[each.id, each.class_index] for each in segments] == stored["segment_classes"].tolist()
    if lifted.levels:  # the heads that only feed the loss; stored for this variant alone
        logits = [
            embed(x).map(lambda rows, level=level: network.segments.logits(level, rows[None], queries)[0])
            for level, (embed, x) in enumerate(zip(network.segments.embed, completion.features, strict=True))
        ]
        for level in (0, 1):
            inside = logits[level].prune(logits[level].sites.within(256 >> level))
            assert sparse_error(inside, stored, f"segments{256 >> level}", 16) <= 0.01
        close(logits[2].on(coarse.sites).features.T, stored["segments64"][:, *coarse.sites.coords[:, 1:].T], 0.01)


def test_from_the_picture_to_the_files(case, house, command, tmp_path):
    options = ("--model", case.path, "--camera", "front3d", "--volumes", "--out", "out")
    result = command("reconstruct", house / "rgb_0004.png", *options)
    assert (result.returncode, result.stderr.count("error")) == (0, 0)
    volume = read_volume(FrameName(tmp_path / "out" / "rgb_0004", "_rgb_0004"), truncation=3)
    theirs = case.stored["distance.coords"][
        (case.stored["distance.values"][:, 0] < 3) | (case.stored["segment_ids"] > 0)
    ]
    assert shared_rows(volume.coords, theirs)[0] >= 0.6
