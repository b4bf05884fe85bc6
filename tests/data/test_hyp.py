import pytest

from gridsight import InputError
from gridsight.data.hyp import read_hyp


def test_files_words_and_mappings(tmp_path):
    file = tmp_path / "lr=1.yaml"
    file.write_bytes("\ufefflr0: 1e-3  # a comment\r\nmosaic: 0\r\n".encode())
    assert read_hyp([file, "mosaic=0.5,anchor_t=4", "scale=0"]) == {
        "lr0": 0.001,
        "mosaic": 0.5,
        "anchor_t": 4,
        "scale": 0,
    }
    assert read_hyp(str(file)) == read_hyp({"lr0": "0.001", "mosaic": 0})


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("mosiac=1", "Did you mean mosaic"),
        ("anchor_t=1", "no anchor can match"),
        ("anchor_t=4.5", "decoder cannot reach"),
        ("lr0=nan", "must be a number"),
        ("box=inf", "must be a number"),
        ("lr0=fast", "must be a number"),
        ("scale=1", r"in \[0, 1\)"),
        ("missing.yaml", "missing.yaml"),
    ],
)
def test_bad_values_are_explained(word, message):
    with pytest.raises(InputError, match=message):
        read_hyp(word)
