"""Time and peak memory of one picture, through the library and the command line, on two threads."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image
from timing import report, seconds

import uni3d
from uni3d.use.reconstruct import SAMPLE, SAMPLE_FOV


def time_library(title: str, pictures: list[Path], folder: Path, fov: float) -> None:
    computing, saving = [], []
    for picture in pictures:
        start = time.perf_counter()
        scene = uni3d.reconstruct(picture, fov=fov, device="cpu")
        computing.append(time.perf_counter() - start)
        saving.append(seconds(scene.save, folder / "scene"))
    report(f"{title}: reconstruct", computing)
    report(f"{title}: reconstruct and save", [a + b for a, b in zip(computing, saving, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="*", type=Path, default=[SAMPLE] * 7)
    parser.add_argument("--fov", type=float, default=SAMPLE_FOV)
    options = parser.parse_args()
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        uni3d.reconstruct(SAMPLE, device="cpu").save(folder / "warm-up")
        time_library("warm", options.pictures, folder, options.fov)
        Image.open(options.pictures[0]).convert("RGB").resize((4032, 3024)).save(folder / "large.jpg")
        time_library("warm, 12 megapixels", [folder / "large.jpg"] * 3, folder, options.fov)
        command = [
            Path(sys.executable).with_name("uni3d"),
            "reconstruct",
            options.pictures[0],
            "--out",
            folder,
            "--device",
            "cpu",
        ]
        environment = os.environ | {"OMP_NUM_THREADS": "2"}
        report(
            "command line, from a cold start",
            [seconds(subprocess.run, command, env=environment, check=True, capture_output=True) for _ in range(3)],
        )


if __name__ == "__main__":
    main()
