import json

import numpy as np
import pytest
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

from uni3d.basics.files import InputError
from uni3d.data.photos import read_depth, read_image, read_picture

ROWS, COLUMNS = np.indices((48, 64))
PIXELS = np.stack([ROWS * 5, COLUMNS * 4, ROWS + COLUMNS], axis=-1).astype(np.uint8)
UNDO = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


@pytest.mark.parametrize("orientation", UNDO)
def test_every_orientation_gives_one_picture(orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(PIXELS).transpose(Image.Transpose[UNDO[orientation]]).save(tmp_path / "a.png", exif=exif)
    assert (read_picture(tmp_path / "a.png")[0].pixels == PIXELS).all()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGBA", "PNG"), ("P", "GIF"), ("CMYK", "TIFF"), ("RGB", "JPEG"), ("RGB", "WEBP"), ("RGB", "HEIF")],
)
def test_files_are_read_by_content(mode, kind, tmp_path):
    register_heif_opener()
    Image.fromarray(PIXELS).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / "lies.png", kind, quality=95)
    assert abs(np.array(read_image(tmp_path / "lies.png"), float) - PIXELS).mean() < 5


def test_sixteen_bit_grey_is_scaled(tmp_path):
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert abs(np.array(read_image(tmp_path / "a.png"), int) - PIXELS[..., :1]).max() <= 1


def test_arrays():
    assert (np.array(read_image(PIXELS / 255)) == PIXELS).all()
    for bad in (
        PIXELS.transpose(2, 0, 1),
        PIXELS.astype(float),
        PIXELS[:8],
        np.zeros((40, 200, 3), np.uint8),
        np.zeros(5),
    ):
        with pytest.raises(InputError):
            read_image(bad)


@pytest.mark.parametrize(("millimetres", "source"), [(26, "exif"), (0, "assumed"), (177, "assumed")])
def test_exif_focal_length_is_used_only_if_plausible(millimetres, source, tmp_path):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = millimetres
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif)
    picture, notes = read_picture(tmp_path / "a.jpg")
    assert picture.camera.source == source
    assert picture.camera.fov == pytest.approx(67.3 if source == "exif" else 65, abs=0.1)
    assert [f"{millimetres} mm" in note for note in notes] == ([] if source == "exif" else [True])


@pytest.mark.parametrize(
    "options",
    [
        *({"focal": focal} for focal in (4.2, 0, -60, float("nan"), float("inf"))),
        *({"fov": fov} for fov in (0, 1.1, 170, 400)),
        *({"camera_height": height} for height in (0, -1, 150, float("nan"))),
        *({"intrinsics": np.array([[60, 0, 32], [0, fy, 24], [0, 0, 1]])} for fy in (np.nan, 6000)),
        {"camera": "phone"},
        {"focal": 60, "fov": 60},
        {"intrinsics": np.array([[600, 0, 320], [0, 600, 240], [0, 0, 1]])},  # for another resolution
        {"intrinsics": np.array([[60, 0, 0], [0, 60, 0], [32, 24, 1]])},  # transposed
    ],
)
def test_implausible_cameras_are_refused(options):
    with pytest.raises(InputError):
        read_picture(PIXELS, **options)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("k.txt", "60 0 31.5\n0 61 23.5\n0 0 1\n"),
        ("k.txt", "\ufeff# from the lab\r\n60,\t0, 31.5\r\n\r\n0,61,23.5\r\n0,0,1"),
        ("k.txt", "60 0 31.5 0\n0 61 23.5 0\n0 0 1 0\n0 0 0 1"),
        ("k.csv", '"60","0","31.5"\n"0","61","23.5"\n"0","0","1"'),
        ("k.json", "\ufeff" + json.dumps([[60, 0, 31.5], [0, 61, 23.5], [0, 0, 1]])),
    ],
)
def test_intrinsics_files(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    camera = read_picture(PIXELS, intrinsics=tmp_path / name)[0].camera
    assert (camera.fx, camera.fy, camera.cx, camera.cy) == (60, 61, 31.5, 23.5)


def test_depth_files(tmp_path):
    Image.fromarray(np.uint16([[1500, 0]])).save(tmp_path / "d.png")
    np.save(tmp_path / "d.npy", [[1.5, np.inf]])
    assert read_depth(tmp_path / "d.png").tolist() == read_depth(tmp_path / "d.npy").tolist() == [[1.5, 0]]
    Image.fromarray(PIXELS[..., 0]).save(tmp_path / "preview.png")
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    for name in ("preview.png", "pickled.npy"):
        with pytest.raises(InputError, match=name):
            read_depth(tmp_path / name)
