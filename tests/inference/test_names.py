from pathlib import PurePosixPath, PureWindowsPath

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gridsight.inference.class_names import folder_names
from gridsight.inference.drawing import class_colour, draw_sheet
from gridsight.inference.lettering import drawable, lettering
from gridsight.inference.naming import unique_stems


@given(st.lists(st.text("aA./\\:_01 \0", max_size=5), max_size=8))
def test_class_folders_are_plain_and_distinct(names):
    folders = folder_names(names)
    assert len({folder.lower() for folder in folders}) == len(names)
    for folder in folders:
        assert PurePosixPath(folder).name == PureWindowsPath(folder).name == folder
        assert folder.strip(". ") == folder != "" and "\0" not in folder


def test_ordinary_class_names_are_their_own_folders():
    assert folder_names(["traffic light", "猫", "NUL"]) == ["traffic light", "猫", "_NUL"]


STEMS = st.lists(st.sampled_from(["_1", "_2", "~2", "~3"]), max_size=2).map("".join)


@given(st.lists(st.tuples(st.sampled_from("aA"), STEMS, st.booleans()), max_size=8))
def test_no_two_inputs_share_an_output_name(inputs):
    paths = [
        f"{n}/{letter}{rest}.{'mp4' if video else 'jpg'}" for n, (letter, rest, video) in enumerate(inputs)
    ]
    videos = {path for path in paths if path.endswith("mp4")}
    used = []
    for path, stem in zip(paths, unique_stems(paths, videos), strict=True):
        used += [stem, f"{stem}_1", f"{stem}_2"] if path in videos else [stem]
    assert len({name.lower() for name in used}) == len(used)


def test_names_are_drawn_or_spelled_out():
    assert drawable("Кот γάτα") == "Кот γάτα"
    assert drawable("猫\n") == "\\u732b\\n"
    cat, dog = lettering("猫", 14), lettering("犬", 14)
    assert cat.any() and not np.array_equal(cat, dog)


def test_a_sheet_enlarges_small_pictures_with_their_boxes():
    boxes = [np.array([[8, 8, 24, 24]]), np.zeros((0, 4))]
    sheet = np.asarray(
        draw_sheet([np.zeros((32, 32, 3), np.uint8)] * 2, boxes, [np.array([1]), np.array([])], ["a", "b"])
    )
    assert tuple(sheet[6 + 320, 6 + 480]) == class_colour(1)
    assert not sheet[6 + 320, 6 + 320].any()
