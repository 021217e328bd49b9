"""Each part beside its fastest peer, in one run on two threads. Y is a forward pass of transformers' Mask2Former."""

import argparse
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timing import HOUSE, TEST_DATA, in_turns

import uni3d
from uni3d.data.folders import FrameFile, find_frames
from uni3d.data.generated import SetPlan, generate
from uni3d.data.volume_cache import VolumeCache
from uni3d.metrics.prq import PRQ
from uni3d.model.backbones import PictureBatch
from uni3d.model.config import PAPER
from uni3d.model.image_losses import ImageLossConfig, ImageTargets, Totals, image_losses, image_targets
from uni3d.model.image_network import ImageNetwork
from uni3d.model.sparse import Sites, SparseTensor
from uni3d.model.sparse_layers import SparseConv
from uni3d.scene.records import CLASSES

Work = Callable[[], object]


@cache
def mask2former() -> torch.nn.Module:
    from transformers import Mask2FormerConfig, Mask2FormerForUniversalSegmentation, ResNetConfig

    backbone = ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    return Mask2FormerForUniversalSegmentation(Mask2FormerConfig(backbone_config=backbone, num_labels=len(CLASSES)))


@torch.no_grad()
def yardstick() -> None:
    mask2former().eval()(torch.zeros(1, 3, 240, 320).normal_())


def in_yardsticks(title: str, work: Work, rounds: int = 7) -> None:
    ours, theirs = in_turns(work, yardstick, rounds=rounds)
    print(f"{title:52} {1000 * ours:7.1f} ms = {ours / theirs:.3f} Y, with Y {1000 * theirs:.0f} ms")


def beside(title: str, ours: Work, theirs: Work, rounds: int = 7) -> None:
    mine, other = in_turns(ours, theirs, rounds=rounds)
    print(f"{title:52} {1000 * mine:7.1f} ms; the peer {1000 * other:.1f} ms, {other / mine:.2f} times as long")


def each_in_turn(work: Callable[..., object], cases: list[object]) -> Work:
    ring = itertools.cycle(cases)
    return lambda: work(next(ring))


def bundled(files: list[FrameFile], _: Path) -> None:
    pictures = [Image.fromarray(file.read(with_volume=False).picture.pixels) for file in files]
    work = each_in_turn(lambda picture: uni3d.reconstruct(picture, camera="front3d", device="cpu"), pictures)
    in_yardsticks("reconstruct, bundled model", work, len(files))


def authors(_: list[FrameFile], folder: Path) -> None:
    if not (maker := TEST_DATA / "parity/make_checkpoint.py").exists() or not HOUSE.exists():
        return print("reconstruct, authors' checkpoint: skipped, as it needs parity/ and real/ in UNI3D_TEST_DATA")
    subprocess.run([sys.executable, maker, path := folder / "model.pth"], check=True, capture_output=True)
    model, picture = uni3d.load(path, "cpu"), HOUSE / "rgb_0004.png"
    in_yardsticks("reconstruct, authors' checkpoint", lambda: uni3d.reconstruct(picture, model, camera="front3d"))
    alone = (  # a child's own peak, which `getrusage` would mix with its parent's
        "import sys, torch, uni3d; torch.set_num_threads(2); model = uni3d.load(sys.argv[1], 'cpu')\n"
        "for _ in range(3): uni3d.reconstruct(sys.argv[2], model, camera='front3d')\n"
        "print(f\"  peak memory {int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1e6:.2f} GB\")"
    )
    subprocess.run([sys.executable, "-c", alone, path, picture], check=sys.platform == "linux")


def convolution_beside_spconv(coords: torch.Tensor, channels: int, backward: bool) -> None:
    import spconv.pytorch as spconv

    spconv.ops.get_current_stream = lambda: 0  # its backward pass asks for a CUDA stream, even on a CPU
    features, keys = torch.randn(len(coords), channels, requires_grad=backward), Sites.of(coords, 1).keys
    ours, theirs = SparseConv(channels, channels), spconv.SubMConv3d(channels, channels, 3, bias=False)
    gradient, indices = torch.randn(len(coords), channels), Sites(keys, 1).coords.int()

    @torch.set_grad_enabled(backward)
    def run(layer: torch.nn.Module, tensor: object) -> None:
        out = layer(tensor).features
        if backward:
            torch.autograd.grad(out, [features, *layer.parameters()], gradient)

    beside(
        f"convolution, {len(keys):,} voxels of {channels}{', with backward' * backward}",
        lambda: run(ours, SparseTensor(Sites(keys, 1), features)),
        lambda: run(theirs, spconv.SparseConvTensor(features, indices, [256] * 3, 1)),
        rounds=15,
    )


def convolution(files: list[FrameFile], _: Path) -> None:
    volume = files[0].read().volume
    coords = F.pad(torch.from_numpy(volume.coords[abs(volume.distance) < 3].astype(np.int64)), (1, 0))
    for channels, backward in itertools.product((16, 32), (False, True)):
        convolution_beside_spconv(coords, channels, backward)


def image_network(files: list[FrameFile], _: Path) -> None:
    network, frames = ImageNetwork(PAPER.image), [file.read(with_volume=False) for file in files[:2]]
    one, both = (PictureBatch.of([frame.picture for frame in frames[:count]]) for count in (1, 2))
    beside("image network, no depth stream", torch.no_grad()(lambda: network.eval()(one, with_depth=False)), yardstick)
    config = ImageLossConfig()
    each = [image_targets(frame.image, config, network.backbone.multiple) for frame in frames]
    targets, totals = ImageTargets.stack(each), Totals(2, sum(len(own.keys) for own in each))
    labels = {
        "mask_labels": [own.masks[:, :240].float() for own in each],
        "class_labels": [own.classes for own in each],
    }

    def step(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Work:
        optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        return lambda: (model.train().zero_grad(), loss().backward(), optimiser.step())

    beside(
        "its training step with loss, batch 2",
        step(network, lambda: sum(image_losses(network(both, with_depth=False), targets, config, totals).values())),
        step(mask2former(), lambda: mask2former()(both.pixels / 128 - 1, **labels).loss),
        rounds=5,
    )


def data(files: list[FrameFile], folder: Path) -> None:
    (volumes := VolumeCache(folder / "cache")).build(files)
    model = uni3d.load(device="cpu")
    pairs = [(model.predict(frame.picture).volume, frame.volume) for frame in map(volumes.read, files)]
    in_yardsticks("PRQ of one frame", each_in_turn(lambda pair: PRQ().add(*pair), pairs), len(files))
    in_yardsticks("one cached 3D training sample", each_in_turn(volumes.read, files), len(files))


PARTS = {part.__name__: part for part in (bundled, authors, convolution, image_network, data)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {', '.join(PARTS)}")
    parts = parser.parse_args().parts
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as name:
        plan = SetPlan(9, 1, 1, lived_in=0, split="validation", seed=7, benchmark_layout=True)
        sets = {"real": HOUSE} if HOUSE.exists() else {}
        for kind, folder in (sets | {"generated": generate(Path(name, "rooms"), plan)}).items():
            files = [file for file in find_frames(folder) if file.has_volume()]
            print(f"{len(files)} {kind} frames")
            for part in parts:
                if kind == "real" or not sets or part not in ("authors", "image_network"):  # those do not vary
                    PARTS[part](files, Path(name))


if __name__ == "__main__":
    main()
