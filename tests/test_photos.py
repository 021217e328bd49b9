import json

import numpy as np
import OpenEXR
import pytest
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

from uni3d.basics.files import InputError
from uni3d.data.photos import read_depth, read_image, read_intrinsics, read_picture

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


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "TIFF", "HEIF"])
@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_orientation_and_focal_length_in_every_format(kind, orientation, tmp_path):
    register_heif_opener()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.FocalLengthIn35mmFilm: 26}
    stored = Image.fromarray(PIXELS).transpose(Image.Transpose[UNDO[orientation]])
    stored.save(tmp_path / "a", kind, exif=exif.tobytes(), **({} if kind == "TIFF" else {"quality": 95}))
    picture, notes = read_picture(tmp_path / "a")
    assert abs(picture.pixels.astype(int) - PIXELS).mean() < 5
    assert (picture.camera.fov, notes) == (pytest.approx(67.3, abs=0.1), [])


def test_a_focal_length_in_true_millimetres(tmp_path):
    exif, tag = Image.Exif(), ExifTags.Base
    exif[ExifTags.IFD.Exif] = {  # 18 mm on a sensor 22.3 mm wide, and since made smaller
        tag.FocalLength: 18.0,
        tag.FocalPlaneXResolution: 6000 / 22.3 * 25.4,
        tag.ExifImageWidth: 6000,
        tag.ExifImageHeight: 4500,
    }
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif)
    assert read_picture(tmp_path / "a.jpg")[0].camera.fov == pytest.approx(63.5, abs=0.1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("grey.png", Image.fromarray(PIXELS[..., 0]), {}),
        ("alpha.png", Image.fromarray(PIXELS[..., 0]).convert("LA"), {}),
        ("palette.png", Image.fromarray(PIXELS[..., 0]).convert("P"), {"transparency": bytes([9, 200])}),
        ("big-endian.tif", Image.fromarray((PIXELS[..., 0] * np.uint16(257)).astype(">u2")), {}),
        ("deep.pgm", Image.fromarray(PIXELS[..., 0] * np.uint16(257)), {}),
        ("float.tif", Image.fromarray(PIXELS[..., 0] / np.float32(255)), {}),
        ("print.jpg", Image.fromarray(PIXELS[..., 0]).convert("RGB").convert("CMYK"), {"quality": 100}),
    ],
)
def test_every_mode_gives_the_plain_pixels(name, image, options, tmp_path):
    image.save(tmp_path / name, **options)
    assert abs(np.array(read_image(tmp_path / name), int) - PIXELS[..., :1]).max() <= 1


def test_postscript_is_not_handed_to_an_interpreter(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", "EPS")
    with pytest.raises(InputError, match="cannot identify"):
        read_image(tmp_path / "a.jpg")


K = [[60, 0, 31.5], [0, 61, 23.5], [0, 0, 1]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("printed.txt", str(np.array(K))),
        ("line.txt", "60 0 31.5 0 61 23.5 0 0 1\r\n"),
        ("tabs.tsv", "6e1\t0\t31.5\t\r\n0\t61\t23.5\t\r\n0\t0\t1\t\r\n"),
        ("named.json", json.dumps({"fx": 60, "fy": 61, "cx": 31.5, "cy": 23.5})),
        ("k.json", json.dumps({"K": K, "width": 64})),
        ("open3d.json", json.dumps({"intrinsic_matrix": np.transpose(K).ravel().tolist()})),
    ],
)
def test_intrinsics_as_other_tools_write_them(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_intrinsics(tmp_path / name).tolist() == K


@pytest.mark.parametrize("text", ["60;0;31,5\n0;61;23,5\n0;0;1", "60 9 31.5\n0 61 23.5\n0 0 1", "# nothing"])
def test_doubtful_intrinsics_are_refused(text, tmp_path):
    (tmp_path / "k.txt").write_text(text)
    with pytest.raises(InputError, match=r"k\.txt"):
        read_picture(PIXELS, intrinsics=tmp_path / "k.txt")


def test_depth_as_renderers_and_scripts_write_it(tmp_path):
    depth = np.float32([[1.5, np.nan], [-1, 2]])
    ones, expected = np.ones_like(depth), [[1.5, 0], [0, 2]]
    layouts = [{"Y": depth}, dict.fromkeys("RGB", depth) | {"A": ones}, {"R": ones, "view.Depth.Z": depth}]
    for channels in layouts:
        OpenEXR.File({}, channels).write(str(tmp_path / "d.exr"))
        assert read_depth(tmp_path / "d.exr").tolist() == expected
    np.savez(tmp_path / "d.npz", depth=depth[None, ..., None])
    assert read_depth(tmp_path / "d.npz").tolist() == expected
    OpenEXR.File({}, {"R": depth, "G": ones}).write(str(tmp_path / "d.exr"))
    with pytest.raises(InputError, match="channels G, R differ"):
        read_depth(tmp_path / "d.exr")
