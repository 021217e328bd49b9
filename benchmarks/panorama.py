"""Time and peak memory of one panorama, through the library and the command line, on two threads."""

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
from uni3d.use.panorama import SAMPLE


def time_library(title: str, pictures: list[Path], folder: Path) -> None:
    computing, whole = [], []
    for picture in pictures:
        start = time.perf_counter()
        scene = uni3d.understand_panorama(picture, device="cpu")
        computing.append(time.perf_counter() - start)
        whole.append(computing[-1] + seconds(scene.save, folder / "scene"))
    report(f"{title}: understand", computing)
    report(f"{title}: understand and save", whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="*", type=Path, default=[SAMPLE] * 7)
    pictures = parser.parse_args().pictures
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        uni3d.understand_panorama(SAMPLE, device="cpu").save(folder / "warm-up")
        time_library("warm", pictures, folder)
        Image.open(pictures[0]).convert("RGB").resize((8192, 4096)).save(folder / "large.jpg")
        time_library("warm, 8192x4096", [folder / "large.jpg"] * 3, folder)
        command = [Path(sys.executable).with_name("uni3d"), "panorama", pictures[0], "--out", folder, "--device", "cpu"]
        options = {"env": os.environ | {"OMP_NUM_THREADS": "2"}, "check": True, "capture_output": True}
        report("command line, from a cold start", [seconds(subprocess.run, command, **options) for _ in range(3)])


if __name__ == "__main__":
    main()
