"""`Padding` against `numpy.pad`, and the lengths that `batch_by_length` goes by."""

import ast

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl

FRAMES = [3, 9, 4, 12, 7, 5, 11, 2]
SPECTRA = [np.ones((6, frames), np.float32) for frames in FRAMES]


@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=12),
    st.sampled_from(["left", "right"]),
    st.sampled_from([{}, {"multiple": 4}, {"length": 12}]),
    st.sampled_from([(), (2,)]),
)
def test_rows_are_padded_as_numpy_pads_them(lengths, side, size, item):
    rows = [np.arange(n * np.prod(item, dtype=int)).reshape(n, *item) for n in lengths]
    table = fl.from_arrays({"x": fl.Ragged.from_rows(rows)})
    batches = table.batch(3, pad={"x": fl.Padding(-1, side, **size)}).loader(workers=0)
    for start, batch in zip(range(0, len(rows), 3), batches, strict=True):
        own = rows[start : start + 3]
        width = size.get("length", max(map(len, own)))
        width += -width % size.get("multiple", 1)
        margins = [(width - len(row), 0)[:: 1 if side == "left" else -1] for row in own]
        expected = [
            np.pad(r, [m, *[(0, 0)] * len(item)], constant_values=-1) for r, m in zip(own, margins, strict=True)
        ]
        np.testing.assert_array_equal(batch["x"], np.stack(expected), strict=True)
        assert batch["x_length"].tolist() == list(map(len, own))


def test_rows_of_one_length_are_padded_too():
    (batch,) = fl.from_arrays({"x": np.ones((2, 3), int)}).batch(2, pad={"x": fl.Padding(0, "left", multiple=4)})
    assert (batch["x"].tolist(), batch["x_length"].tolist()) == ([[0, 1, 1, 1]] * 2, [3, 3])


def test_a_row_over_the_length_is_an_error_after_the_batches_before_it():
    table = fl.from_arrays({"x": [np.ones(9 if i == 70 else 1 + i % 3) for i in range(99)]})
    batches = []
    with pytest.raises(fl.UsageError, match=r"70.*length 9, which is over Padding\(length=8\)"):
        batches.extend(table.batch(2, pad={"x": fl.Padding(0, length=8)}).loader(on_error="replace"))
    assert [batch["x"].shape for batch in batches] == [(2, 8)] * 35


def test_the_axis_that_varies_is_padded_unless_that_is_unclear():
    padded = fl.from_arrays({"x": SPECTRA}).batch(2, pad={"x": fl.Padding(0, "left", multiple=4)})
    assert [batch["x"].shape for batch in padded] == [(2, 6, 12), (2, 6, 12), (2, 6, 8), (2, 6, 12)]
    assert next(iter(padded))["x"][0, 0].tolist() == [0] * 9 + [1] * 3
    images = fl.from_arrays({"x": [np.ones((5, 2, 3)), np.ones((1, 9, 3))]})
    with pytest.raises(fl.UsageError, match=r"axis=\(0, 1\)"):
        list(images.batch(2, pad={"x": fl.Padding(0, multiple=4)}))
    (batch,) = images.batch(2, pad={"x": fl.Padding(0, multiple=4, axis=(0, 1))})
    assert batch["x"].shape == (2, 8, 12, 3)
    with pytest.raises(fl.UsageError, match='lengths="length"'):
        len(images.batch_by_length("x", size=2))


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(5, 2, 3), (1, 9, 3)], (8, 12, 3)),
        ([(3, 5, 2), (3, 1, 9)], (3, 8, 12)),
        ([(0, 5, 2), (2, 1, 9)], (2, 8, 12)),
        ([(2, 5, 2, 3), (3, 1, 9, 3)], (3, 8, 12, 3)),
    ],
    ids=["channels last", "channels first", "masks", "clips"],
)
def test_the_axes_that_the_error_names_are_the_height_and_width(shapes, expected):
    images = fl.from_arrays({"x": list(map(np.ones, shapes))})
    with pytest.raises(fl.UsageError, match="give Padding axis=") as caught:
        list(images.batch(2, pad={"x": fl.Padding(0, multiple=4)}))
    axis = ast.literal_eval(str(caught.value).rpartition("axis=")[2])
    (batch,) = images.batch(2, pad={"x": fl.Padding(0, multiple=4, axis=axis)})
    assert batch["x"].shape == (2, *expected)


@pytest.mark.parametrize("options", [{"side": "both"}, {"multiple": 0}, {"length": 6, "multiple": 4}, {"axis": "x"}])
def test_bad_padding_is_refused(options):
    with pytest.raises(fl.UsageError):
        fl.Padding(0, **options)


@pytest.mark.parametrize("source", [fl.from_arrays({"x": SPECTRA}), fl.from_items(SPECTRA, columns="x")])
def test_batch_by_length_measures_the_axis_that_varies(source):
    shapes = [batch["x"].shape for batch in source.batch_by_length("x", max_tokens=24, pad={"x": 0})]
    assert sorted(shapes) == [(2, 6, 9), (2, 6, 12), (4, 6, 5)]


@pytest.mark.parametrize("padding", [fl.Padding(0, multiple=8), fl.Padding(0, length=16)])
@pytest.mark.parametrize("lengths", [None, "n"])
def test_max_tokens_counts_the_padding(padding, lengths):
    table = fl.from_arrays({"x": [np.ones(n) for n in FRAMES], "n": FRAMES})
    batches = list(table.batch_by_length("x", max_tokens=32, lengths=lengths, pad={"x": padding}))
    assert max(batch["x"].size for batch in batches) == 32
    with pytest.raises(fl.UsageError, match="16 once padded"):
        len(table.batch_by_length("x", max_tokens=15, lengths=lengths, pad={"x": padding}))


def test_lengths_from_another_column_decode_nothing_and_allow_random_maps():
    decoded = []
    table = fl.from_arrays({"x": FRAMES, "seconds": np.array(FRAMES) / 16})
    table = table.map(lambda n, rng: decoded.append(n) or rng.random(n), on="x")
    batched = table.batch_by_length("x", lengths="seconds", max_tokens=1.5, pad={"x": 0})
    assert (len(batched), decoded) == (3, [])
    assert sorted(batch["x"].shape for batch in batched) == [(2, 9), (2, 12), (4, 5)]
    bucketed = table.batch_by_length("x", lengths="seconds", size=9, boundaries=[0.3])
    assert [batch["x"].lengths.tolist() for batch in bucketed] == [[3, 4, 2], [9, 12, 7, 5, 11]]


@pytest.mark.parametrize(("bad", "error"), [(np.nan, fl.DataError), (-1, fl.DataError), (None, fl.UsageError)])
def test_what_is_not_a_length_is_refused(bad, error):
    with pytest.raises(error, match="'n'"):
        len(fl.from_arrays({"x": [[1], [2, 3]], "n": [1.0, bad]}).batch_by_length("x", lengths="n", size=2))
