"""The compiled JSON parser, against Python's own."""

import json
import math

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.core.columns import Blobs
from feedline.formats.text.json_arrow import ArrowParser

LEAVES = {
    pa.large_string(): st.text() | st.text('ab"\\\n/\u00e9\U0001f600', max_size=40),
    pa.int64(): st.integers(-(2**63) + 1, 2**63 - 1),
    pa.float64(): st.floats(allow_nan=False, allow_infinity=False)
    | st.integers(-(10**9), 10**9).map(lambda n: n / 1000),
    pa.bool_(): st.booleans(),
    pa.null(): st.none(),
}
KEYS = st.text('ab"\u00e9', max_size=3)
TYPES = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda inner: inner.map(pa.large_list) | st.dictionaries(KEYS, inner, max_size=3).map(pa.struct),
    max_leaves=6,
)


def values_of(kind):
    if pa.types.is_struct(kind):
        own = st.fixed_dictionaries({field.name: values_of(field.type) for field in kind})
        own = own.flatmap(lambda found: st.permutations(list(found.items()))).map(dict)
    else:
        own = st.lists(values_of(kind.value_type), max_size=3) if kind.num_fields else LEAVES[kind]
    return own | own | st.none()


@st.composite
def documents(draw):
    """The types of some keys, and the text of records that have some of those."""
    kinds = draw(st.dictionaries(KEYS, TYPES, min_size=1, max_size=3))
    records = st.fixed_dictionaries({}, optional={name: values_of(kind) for name, kind in kinds.items()})
    options = {"ensure_ascii": draw(st.booleans()), "indent": draw(st.sampled_from([None, "\t"]))}
    options["separators"] = draw(st.sampled_from([(",", ":"), (" , ", " : ")]))
    return kinds, [json.dumps(record, **options).encode() for record in draw(st.lists(records, max_size=4))]


def parsed(kinds, texts):
    if not (arrays := ArrowParser(kinds).parse(Blobs.from_rows([text + b"\n" for text in texts]).data)):
        return None
    for array in arrays.values():
        array.validate(full=True)
    return pa.table(arrays).to_pylist()


@settings(max_examples=300)
@given(documents())
def test_records_that_fit_give_pythons_values(document):
    kinds, texts = document
    assert parsed(kinds, texts) == [dict.fromkeys(kinds) | json.loads(text) for text in texts]


@settings(max_examples=500)
@given(documents(), st.data())
def test_changed_records_give_pythons_values_or_nothing(document, data):
    kinds, texts = document
    text = bytearray(texts[0] if texts else b"{}")
    at = data.draw(st.integers(0, len(text)))
    text[at : at + data.draw(st.integers(0, 2))] = data.draw(
        st.lists(st.sampled_from(b'{}[]",:\\u0-.e9n\0\xc3'), max_size=2)
    )
    found = parsed(kinds, [bytes(text)])
    assert found is None or found == [dict.fromkeys(kinds) | json.loads(text.decode())]


@pytest.mark.parametrize(
    "number", ["-0", "-0.0", "1E+2", "0.1e-2", "9007199254740992", "1e23", "8.5e-323", "0.30000000000000004", "1e-999"]
)
def test_floats_have_pythons_bits(number):
    ((found,),) = (record.values() for record in parsed({"x": pa.float64()}, [f'{{"x": {number}}}'.encode()]))
    expected = float(json.loads(number))
    assert (found, math.copysign(1, found)) == (expected, math.copysign(1, expected))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *((pa.float64(), value) for value in ("9007199254740993", "1e999", "1.", ".5", "01", "1e", "+1", "NaN", "-")),
        *((pa.int64(), value) for value in ("9223372036854775808", "18446744073709551617", "1.0", "1e2", "true")),
        *((pa.large_string(), value) for value in ('"\\ud800"', '"\\udc00\\ud800"', '"\\x"', '"\t"', '"a', '"\\u12"')),
        *((pa.large_list(pa.int64()), value) for value in ("[1,]", "[,1]", "[1 2]", "[1}", "[1", "1")),
        *((pa.struct({"a": pa.int64()}), value) for value in ("{}", '{"b": 1}', '{"a": 1, "a": 2}', '{"a": 1,}')),
        *((pa.int64(), value) for value in ('1, "x": 2', '1} {"x": 2', '1, "y": 2')),
    ],
)
def test_what_does_not_fit_exactly_is_left_to_the_other_parser(kind, value):
    assert parsed({"x": kind}, [f'{{"x": {value}}}'.encode()]) is None


def test_nulls_are_stored_as_python_would_store_them(tmp_path):
    records = [
        {"n": None, "meta": None},
        {"n": 1, "meta": {"tags": [None, "a"], "at": None}},
        {"meta": {"tags": [], "at": 2}},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    expected = [{"n": None} | record for record in records]
    assert list(fl.convert(fl.open(tmp_path / "a.jsonl"), tmp_path / "nulls")) == expected
    filled = fl.convert(fl.open(tmp_path / "a.jsonl", nulls={"n": 7}), tmp_path / "filled")
    assert [row["n"] for row in filled] == [7, 1, 7]


@pytest.mark.parametrize("columns", [None, ["ids"]])
def test_objects_beside_lists_are_read_and_checked(tmp_path, columns):
    records = [{"meta": {"a": ["}", n]}, "ids": [n] * n, "any": n or "a,"} for n in range(3)]
    (tmp_path / "a.jsonl").write_text("\n".join([*map(json.dumps, records), '{"meta": {a}, "ids": [], "any": 1}']))
    dataset = fl.open(tmp_path / "a.jsonl", columns=columns)
    found = [row | {"ids": row["ids"].tolist()} for row in dataset.take(3)]
    assert found == [{name: record[name] for name in columns or record} for record in records]
    with pytest.raises(fl.DataError, match="line 4"):
        dataset[3]
