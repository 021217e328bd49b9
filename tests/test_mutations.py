"""Any damaged file gives a result, or a message that names it."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import uni3d
from uni3d.basics.files import InputError
from uni3d.data.generated import load_generated
from uni3d.data.photos import read_picture
from uni3d.relations.report import relations
from uni3d.use.reconstruct import SAMPLE

STORED = Path(__file__).parent / "fixtures" / "format-1"
SCENES = [STORED / "photo/scene.json", STORED / "panorama/scene.json", *STORED.glob("panoramas/scenes/*.json")]
DELETE = object()
JUNK = [DELETE, None, True, "", "floor", "1", -1, 0, 2, 1e-300, 1e8, 1e300, float("nan"), [], {}, [[]], [0, 0, 0]]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@pytest.mark.parametrize("source", SCENES, ids=lambda path: path.parent.name)
def test_a_scene_with_one_value_changed(source, tmp_path):
    @settings(max_examples=120)
    @given(st.randoms(use_true_random=True), st.sampled_from(JUNK), st.sampled_from(["contact", "paper"]))
    def check(random, junk, method):
        document = json.loads(source.read_text())
        every = list(places(document))
        holder, key = random.choices(every, [1 + 5 * isinstance(key, str) for _, key in every])[0]
        holder.pop(key) if junk is DELETE else holder.__setitem__(key, junk)
        (tmp_path / "a.json").write_text(json.dumps(document))
        try:
            room = uni3d.read_room(tmp_path / "a.json", strict=False)
        except InputError as error:
            assert "a.json" in str(error)
        else:
            found = json.loads(json.dumps(relations(room, method), allow_nan=False))
            assert len(found["supported_by"]) >= len(room.objects)

    check()


@pytest.mark.parametrize(
    ("source", "read"),
    [
        (SCENES[1], uni3d.read_room),
        (SAMPLE, read_picture),
        (STORED / "rooms/room00000/frame_0000.npz", lambda path: load_generated(path, with_volume=False)),
        (SAMPLE.with_name("small.safetensors"), lambda path: uni3d.load(path, "cpu")),
    ],
    ids=["scene", "picture", "frame", "weights"],
)
def test_a_file_with_bytes_changed_or_cut_off(source, read, tmp_path):
    data, path = source.read_bytes(), tmp_path / source.name

    @given(st.integers(0, min(len(data), 1500)), st.binary(max_size=4), st.booleans())
    def check(place, junk, is_cut):
        path.write_bytes(data[:place] + junk + (b"" if is_cut else data[place + len(junk) :]))
        try:
            assert read(path) is not None
        except InputError as error:
            assert source.name in str(error)
            assert "\n" not in str(error)

    check()


@pytest.mark.parametrize("junk", ["", 0, [], {}, False])
def test_an_empty_layout_is_refused(junk, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(json.loads(SCENES[1].read_text()) | {"layout": junk}))
    with pytest.raises(InputError, match=r"a\.json"):
        uni3d.read_room(tmp_path / "a.json")
