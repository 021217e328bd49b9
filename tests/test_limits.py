"""Small files that ask for too much are refused before the memory is spent."""

import json
import struct
import tracemalloc
import zipfile
import zlib
from dataclasses import asdict

import numpy as np
import OpenEXR
import pytest
from PIL import Image
from safetensors.numpy import save_file

import uni3d
from uni3d.basics.files import InputError
from uni3d.data.generated import load_generated
from uni3d.data.photos import read_depth, read_image, read_intrinsics
from uni3d.model.config import PAPER
from uni3d.relations.report import relations
from uni3d.scene.volume_files import read_array

BOX = {"centre": [1, 1, 0.5], "size": [1, 1, 1], "axes": np.eye(3).tolist()}


def png(path, side):
    """Only its header is that large."""
    Image.new("I;16", (40, 40)).save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)


def exr(path):
    OpenEXR.File({}, {"Z": np.ones((4, 4), np.float32)}).write(str(path))
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<4i", 0, 0, 3, 3), struct.pack("<4i", 0, 0, 40_000, 40_000))
    )


def archive(path):
    """Only its directory is that large."""
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("data.npy", b"0")
        file.getinfo("data.npy").file_size = 3_000_000_000


def scene(path, count, **more):
    objects = [{"id": n, "class": "chair", "score": 1, "box": BOX, "supported_by": None} for n in range(count)]
    path.write_text(json.dumps({"format_version": 1, "objects": objects} | more))


def weights(path, **fields):
    save_file({"a": np.zeros(1)}, path, {"format_version": "1", "config": json.dumps(asdict(PAPER.changed(**fields)))})


CASES = {
    "large.png": (lambda path: png(path, 12_000), read_image, "120 megapixels"),
    "huge.png": (lambda path: png(path, 60_000), read_image, "120 megapixels"),
    "depth.png": (lambda path: png(path, 12_000), read_depth, "120 megapixels"),
    "depth.exr": (exr, read_depth, "120 megapixels"),
    "depth.npz": (archive, read_depth, "unpacks to 3,000 MB"),
    "volume.npz": (archive, lambda path: read_array(path, (1,)), "limit is 600 MB"),
    "frame.npz": (archive, load_generated, "limit is 600 MB"),
    "model.pth": (archive, uni3d.load, "limit is 2,000 MB"),
    "wide.safetensors": (lambda path: weights(path, decoder_hidden=10**8), uni3d.load, "than the file holds"),
    "deep.safetensors": (lambda path: weights(path, decoder_layers=10**8), uni3d.load, "than the file holds"),
    "k.txt": (lambda path: path.write_text("0 " * 600_000), read_intrinsics, "larger than 1 MB"),
    "nested.json": (lambda path: path.write_text("[" * 100_000), uni3d.read_room, "64 levels"),
    "values.json": (lambda path: path.write_text("[" + "[]," * 3_000_000 + "0]"), uni3d.read_room, "5,000,000 values"),
    "objects.json": (lambda path: scene(path, 5001), uni3d.read_room, "limit is 5000"),
    "corners.json": (
        lambda path: scene(path, 1, layout={"floor": [[0, 1]] * 1001, "height": 3}),
        uni3d.read_room,
        "limit is 1000",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_refused_by_name_and_in_little_memory(name, tmp_path, model):
    write, read, cause = CASES[name]
    write(tmp_path / name)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


def test_objects_heaped_in_one_place_are_refused(tmp_path):
    scene(tmp_path / "heap.json", 1100)
    with pytest.raises(InputError, match="pairs of objects"):
        relations(uni3d.read_room(tmp_path / "heap.json"))
