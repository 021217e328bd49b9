"""The bundled model on real photos, given only their focal length: depth, beds, classes and false alarms."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import uni3d
from uni3d.geometry.grid import FAR, NEAR
from uni3d.scene.records import CLASSES
from uni3d.scene.scene import Scene
from uni3d.use.photo_scores import abs_rel

SETS = {"nyu": (519.0, 1000), "sun": (529.5, 8000)}  # focal length in pixels; depth values per metre
# NYU's 13 classes that we have too, and which of ours count for each. Pictures and windows are no class of ours.
NYU_CLASSES = {
    1: ["bed"],
    3: ["ceiling"],
    4: ["chair"],
    5: ["floor"],
    6: ["cabinet", "dresser"],
    9: ["sofa"],
    10: ["table", "desk"],
    12: ["wall"],
}


def scenes(folder: Path) -> Iterator[tuple[Path, Scene]]:
    for path in sorted(folder.glob("rgb_*.png")):
        yield path, uni3d.reconstruct(path, focal=SETS[folder.name][0])


def depth_errors(path: Path, scene: Scene) -> tuple[float, float, float, float]:
    """Abs-rel; the median ratio to the truth, and abs-rel without it; the error of a guessed focal length."""
    true = np.array(Image.open(path.with_name(path.name.replace("rgb", "depth")))) / SETS[path.parent.name][1]
    valid = (true > NEAR) & (true < FAR)
    scale, lens = np.median(scene.depth[valid] / true[valid]), uni3d.reconstruct(path).camera.fx / scene.camera.fx
    return abs_rel(scene.depth, true), scale, abs_rel(scene.depth / scale, true), abs(lens - 1)


def class_hits(labels: Path, scene: Scene) -> np.ndarray:
    """(8, 2) for each of `NYU_CLASSES`: its pixels that are right, and all its pixels."""
    true = np.array(Image.open(labels))
    found = np.array(Image.fromarray(scene.image.classes.astype(np.uint8)).resize(true.shape[::-1], Image.NEAREST))
    return np.array(
        [
            (np.isin(found[true == theirs], [CLASSES.index(name) for name in ours]).sum(), (true == theirs).sum())
            for theirs, ours in NYU_CLASSES.items()
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="with nyu/ and sun/, each of rgb_N.png, depth_N.png and label13_N.png"
    )
    for name in SETS:
        errors, beds, alarms, hits = [], 0, 0, []
        for path, scene in scenes(parser.parse_args().folder / name):
            errors.append(depth_errors(path, scene))
            beds += [item.label for item in scene.room.objects].count("bed") == 1
            alarms += any("unreliable" in warning for warning in scene.warnings)
            if (labels := path.with_name(path.name.replace("rgb", "label13"))).exists():
                hits.append(class_hits(labels, scene))
        error, scale, rescaled, lens = np.mean(errors, axis=0)
        print(f"{name}: {len(errors)} photos, abs-rel {error:.3f}, one bed in {beds}, unreliable {alarms}")
        print(f"{name}: scale {scale:.3f}, abs-rel without it {rescaled:.3f}; a guessed focal length is off {lens:.1%}")
        if hits:
            right, pixels = np.sum(hits, axis=0).T
            each = {
                ours[0]: f"{a / b:.0%}" for ours, a, b in zip(NYU_CLASSES.values(), right, pixels, strict=True) if b
            }
            print(f"{name}: {len(hits)} labelled, {right.sum() / pixels.sum():.1%} of pixels right: {each}")


if __name__ == "__main__":
    main()
