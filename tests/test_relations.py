from dataclasses import replace

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from uni3d.data.buildings import outline
from uni3d.data.catalogue import Stock
from uni3d.data.scene_state import tree_faults
from uni3d.geometry.boxes import OrientedBox
from uni3d.geometry.camera import upright_pose
from uni3d.metrics.detection import DetectionScores, box_iou
from uni3d.relations.collisions import architecture_collisions, box_collisions, boxes_of, mesh_collisions
from uni3d.relations.dense_rooms import boxes_only, dense_room, noised
from uni3d.relations.heuristic import RelationScores, attachments, hard_cases, paper_support, support_tree
from uni3d.relations.matching_sets import matching_sets, swap_set
from uni3d.relations.optimiser import faults, optimise
from uni3d.relations.paper_optimiser import VARIANTS, Evidence, _Batch, paper_optimise, residuals
from uni3d.relations.report import relations
from uni3d.relations.separation import penetration
from uni3d.relations.support import contact_support, with_support
from uni3d.relations.tree_view import support_graph, support_plot
from uni3d.scene.records import Layout, Room, RoomObject
from uni3d.use.relation_results import is_degenerate, optimisation_table, support_table

LAYOUT = Layout(np.array([(0, 0), (5, 0), (5, 4), (0, 4.0)]), 2.6)


def block(name, base, size, label="other"):
    return RoomObject(name, label, OrientedBox(np.add(base, (0, 0, size[2] / 2)), np.array(size, float), np.eye(3)))


def room_of(*objects):
    return Room(list(objects), layout=LAYOUT, viewpoint=np.array([2.5, 2, 1.6]))


def heap(seed, count=15):
    """Boxes at any angle, through each other and the walls."""
    rng = np.random.default_rng(seed)
    boxes = map(
        OrientedBox,
        rng.uniform(-0.2, 2, (count, 3)),
        rng.uniform(0, 1.2, (count, 3)),
        Rotation.random(count, rng).as_matrix(),
    )
    return room_of(*(RoomObject(number, "other", box) for number, box in enumerate(boxes)))


@pytest.fixture(scope="module")
def rooms():
    return [dense_room(seed, "train", Stock(folder=None)) for seed in range(100, 112)]


@pytest.fixture(scope="module")
def shaken(rooms):
    return [noised(room, np.random.default_rng(seed)) for seed, room in enumerate(rooms)]


@given(st.floats(-3.2, 3.2), st.permutations(range(13)), st.permutations(range(3)))
def test_the_hard_cases_need_no_labels_order_or_alignment(yaw, order, axes):
    room, pose = hard_cases(), upright_pose(7, -3, yaw=yaw)
    objects = [room.objects[row].moved(pose) for row in order]
    objects = [
        replace(item, label="x", box=OrientedBox(item.box.centre, item.box.size[axes], item.box.axes[:, axes]))
        for item in objects
    ]
    layout = Layout((room.layout.floor @ pose[:2, :2].T + pose[:2, 3])[::-1], 2.6)
    assert contact_support(Room(objects, layout=layout)) == support_tree(room)


DRESSER, SHELVES = block("under", (2, 0.25, 0), (1.2, 0.5, 0.9)), block("under", (2, 0.16, 0), (1, 0.32, 2))


@pytest.mark.parametrize(
    ("under", "base", "size", "supporter"),
    [
        (DRESSER, (2, 0.03, 0.92), (0.8, 0.04, 0.6), "wall"),  # a picture 2 cm above
        (DRESSER, (2, 0.02, 0.9), (0.8, 0.04, 0.6), "under"),  # the same, standing on it
        (DRESSER, (2, 0.1, 0.9), (0.2, 0.2, 0.4), "under"),  # a lamp that touches the wall
        (DRESSER, (2, 0.17, 1.4), (1.0, 0.34, 0.7), "wall"),  # a wall cabinet
        (DRESSER, (2, 0.3, 0), (0.3, 0.3, 0.4), "floor"),  # a bin, wholly inside a desk's box
        (DRESSER, (2, 0.4, 1.2), (0.3, 0.3, 1.4), "ceiling"),  # a low pendant
        (SHELVES, (2, 0.04, 1.0), (0.18, 0.04, 0.25), "under"),  # a book, flat against the back
        (SHELVES, (2, 0.2, 0.1), (0.04, 0.18, 0.25), "under"),  # on the bottom shelf
        (SHELVES, (2.8, 0.3, 0.02), (0.6, 0.6, 2.58), "floor"),  # from floor to ceiling
    ],
)
def test_close_calls(under, base, size, supporter):
    assert contact_support(room_of(under, block("it", base, size))) == {"under": "floor", "it": supporter}


@given(st.integers(0, 999))
def test_any_heap_gets_a_tree_and_the_collisions_of_brute_force(seed):
    room = heap(seed)
    found, boxes = contact_support(room), boxes_of(room.objects).grown(-0.05)
    assert (None in found.values(), list(tree_faults(found))) == (False, [])
    i, j = np.triu_indices(len(boxes), 1)
    assert box_collisions(room) == [*map(tuple, np.c_[i, j][penetration(boxes[i], boxes[j]) >= 0].tolist())]


@pytest.mark.parametrize(("gap", "expected"), [(0.1, True), (0.101, False)])
def test_the_heuristics_tolerance_is_a_tenth_of_a_metre(gap, expected):
    low, high = block("low", (0.5 + gap, 2, gap), (1, 1, 1)), block("high", (1.5 + 2 * gap, 2, 0.6), (1, 1, 2 - gap))
    found = paper_support(room_of(low, high))
    assert found == ({"low": ["floor", "wall"], "high": ["low", "ceiling"]} if expected else {"low": [], "high": []})


def test_attachment_scores_and_architecture_collisions():
    room = room_of(
        block("a", (0.35, 1, -0.11), (1, 1, 1)),
        block("b", (0.45, 1.5, 0.9), (1, 1, 1.75)),
        block("outside", (9, 9, -1), (1, 1, 1)),
    )
    assert architecture_collisions(room) == {"wall": ["a"], "floor": ["a"], "ceiling": []}
    true = attachments(room).statements(room)
    assert true == {"object": {("a", "b"), ("b", "a")}, "wall": {("a", 3), ("b", 3)}, "floor": {"a"}, "ceiling": {"b"}}
    summary = RelationScores().add(true | {"wall": {("a", 3), ("a", 0)}}, true).summary()
    assert summary == {"object": 100, "wall": 50, "floor": 100, "ceiling": 100}


def test_average_precision_by_hand():
    truth = [block(number, (2 * number, 0, 0), (1, 1, 1), "chair") for number in range(4)]
    found = [replace(truth[row], score=score) for row, score in ((0, 0.9), (0, 0.8), (1, 0.7), (2, 0.6))]  # one twice
    scores = DetectionScores().add([*found, replace(truth[3], label="bed")], truth)
    assert scores.average_precision() == {"chair": 100 * (1 + 0.75 + 0.75) / 4}
    assert scores.summary() == pytest.approx({"map": 62.5, "reference_map": 62.5 / 2, "iou": 100})
    assert DetectionScores().add([], truth).summary() == {"map": 0, "reference_map": 0, "iou": 0}


def test_generated_rooms(rooms, shaken):
    support = support_table(rooms, shaken)
    assert support["true: contact, boxes"]["object"] >= 95 > support["true: paper's heuristic"]["object"]
    assert support["noised: contact, boxes"]["object"] >= 80
    assert sum(len(box_collisions(room)) for room in rooms) > 10
    assert not any(map(mesh_collisions, rooms))
    table = optimisation_table(rooms, shaken)
    assert table["ours"]["IoU"] > table["noised"]["IoU"]
    assert table["ours"]["mesh collisions"] <= table["noised"]["mesh collisions"] / 2
    assert table["ours"]["degenerate scenes"] == 0


def test_a_true_room_is_left_nearly_alone(rooms):
    for room, result in zip(rooms[:4], optimise(rooms[:4]), strict=True):
        assert np.mean([box_iou(a.box, b.box) for a, b in zip(room.objects, result.objects, strict=True)]) > 0.9
        assert (support_tree(result), mesh_collisions(result)) == (support_tree(room), [])


@pytest.mark.parametrize("seed", range(4))
def test_a_heap_is_never_made_worse(seed):
    room = with_support(heap(seed))
    [result] = optimise([room])
    assert faults(result) <= faults(room)
    assert not is_degenerate(result, room)
    assert all((a.box.size == b.box.size).all() for a, b in zip(room.objects, result.objects, strict=True))


@pytest.mark.parametrize("method", [optimise, paper_optimise])
def test_a_batch_gives_what_its_rooms_give_alone(shaken, method, device):
    batch = [boxes_only(shaken[0]), room_of(), boxes_only(shaken[1])]
    together, [alone] = method(batch, steps=10, device=device), method(batch[2:], steps=10)
    assert np.allclose(*(boxes_of(each.objects).centre for each in (together[2], alone)), atol=1e-3)


def test_the_papers_residuals_by_hand():
    room = room_of(
        block("a", (1, 1, 0.2), (1, 1, 1)), block("b", (1.9, 1, -0.1), (1, 1, 1)), block("c", (4.7, 3, 0), (1, 1, 2.5))
    )
    batch = _Batch(
        [room], [replace(Evidence.of(room), floor_touch=np.array([0.55, 1, 1]), touch=np.ones((3, 3)))], "cpu"
    )
    terms = {name: values.tolist() for name, values in residuals(batch.start, batch).items()}
    assert terms["object collision"][:3] == pytest.approx([0, 2 * (0.1 + 1 + 0.7), 0], abs=1e-4)
    assert terms["object touch"][:3] == pytest.approx([0, 0, 2 * (2.7 + 1)], abs=1e-4)
    assert terms["floor touch"] == pytest.approx([0.1, 0, 0], abs=1e-4)
    assert terms["ceiling touch"] == pytest.approx([0, 0, 0.1], abs=1e-4)
    assert sorted(terms["wall collision"][2]) == pytest.approx([0] * 4 + [0.2] * 4, abs=1e-4)
    assert sum(terms["floor collision"][1]) == pytest.approx(0.4, abs=1e-4)
    assert max(map(abs, terms["object rotation"] + terms["wall rotation"])) <= np.pi / 8 + 1e-4
    assert not any(terms["order"])


def test_the_distance_outside_a_bent_room(rooms):
    room = max(rooms, key=lambda room: len(room.layout.floor))
    corners = torch.rand(len(room.objects), 8, 3) * 9 - 1
    expected = shapely.distance(outline(room.layout.floor), shapely.points(corners[..., :2].numpy()))
    assert _Batch([room], [Evidence.of(room)], "cpu").outside(corners).numpy() == pytest.approx(expected, abs=1e-4)


def test_the_four_variants_differ(rooms, shaken):
    results = [paper_optimise(shaken[:1], [Evidence.of(rooms[0])], variant, steps=5)[0] for variant in VARIANTS]
    assert len({boxes_of(room.objects).centre.tobytes() for room in results}) == 4


@pytest.mark.parametrize("role", ["side table", "dresser", "dining table"])
def test_what_stood_on_a_swapped_set_still_does(rooms, role):
    piece, carried = Stock(folder=None).draw(np.random.default_rng(1), role), 0
    for room in rooms[:6]:
        members = [item.id for item in room.objects if item.label in ("table", "desk")][:1]
        swapped = swap_set(room, members, piece)
        above = [item.id for item in room.objects if item.supported_by in members]
        for name in above:
            pair = [item for item in swapped.objects if item.id in (name, *members)]
            assert contact_support(replace(swapped, objects=pair))[name] == members[0]
            assert pair[1].mesh.vertices[:, 2].min() <= pair[0].mesh.vertices[:, 2].max() + 1e-4
        assert support_tree(swapped) == support_tree(room)
        carried += len(above)
    assert carried > 4


def test_a_swap_keeps_the_held_side_and_carries_a_stack():
    room, piece = hard_cases(), Stock(folder=None).draw(np.random.default_rng(0), "sideboard")
    swapped = {item.id: item for item in swap_set(room, ["table", "wardrobe", "pendant"], piece).objects}
    (bottom, top), names = boxes_of(list(swapped.values())).heights(), list(swapped)
    assert bottom[names.index("tray")] == pytest.approx(top[names.index("table")], abs=1e-3)
    assert bottom[names.index("plate")] == pytest.approx(top[names.index("tray")])
    assert (top[names.index("pendant")], swapped["wardrobe"].box.corners()[:, 1].max()) == pytest.approx((2.6, 4))
    assert matching_sets(Room(list(swapped.values()))) == [["wardrobe", "table", "pendant"]]


def test_sets_without_models_go_by_class_and_size():
    sizes = {"a": (0.5, 0.4, 1), "b": (0.42, 0.52, 0.95), "c": (0.9, 0.9, 1)}
    chairs = [block(name, (0, 0, 0), size, "chair") for name, size in sizes.items()]
    assert matching_sets(room_of(*chairs, block("d", (0, 0, 0), sizes["a"], "lamp"))) == [["a", "b"]]


def test_an_empty_room_and_markup_in_labels(tmp_path):
    assert relations(room_of())["supported_by"] == relations(Room([]), "paper")["supported_by"] == {}
    room = with_support(room_of(block(1, (1, 1, 0), (1, 1, 1), r"$\nope$<img src=x>")))
    support_graph(room).savefig(tmp_path / "graph.png")
    assert not any("<img" in str(getattr(each, "text", "")) + str(each.name) for each in support_plot(room).objects)
