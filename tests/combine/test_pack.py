import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
from helpers import number_stream, printed_by
from hypothesis import given
from hypothesis import strategies as st
from remote_data import bytes_in, cache, web  # noqa: F401

import feedline as fl
from feedline.combine.packing import source as packing

#: Token t of document d is d * APART + t + 1, so every token is distinct, and none is 0.
APART = 1000


def documents_of(lengths):
    return [number * APART + 1 + np.arange(length) for number, length in enumerate(lengths)]


def corpus(lengths):
    tokens = documents_of(lengths)
    return fl.from_arrays(
        {"tokens": tokens, "mask": [(own % 2).astype(np.int8) for own in tokens], "id": range(len(tokens))}
    )


def rows_of(dataset, **options):
    loader = dataset.loader(**{"workers": 0, "seed": 0} | options) if isinstance(dataset, fl.Dataset) else dataset
    return [{name: column.tolist() for name, column in row.items()} for row in loader]


def pieces_of(row, length):
    """The row's pieces, once its ids have been checked against them."""
    assert {len(column) for column in row.values()} == {length}
    real = [token for token, segment in zip(row["tokens"], row["segment_ids"], strict=True) if segment]
    pieces = [list(group) for _, group in itertools.groupby(real, lambda token: token // APART)]
    padding = [0] * (length - len(real))
    assert row["segment_ids"] == [n for n, piece in enumerate(pieces, 1) for _ in piece] + padding
    assert row["position_ids"] == [n for piece in pieces for n in range(len(piece))] + padding
    return pieces


def best_fit_rows(lengths, length):
    """How many rows best fit decreasing needs, the plain way."""
    rooms = []
    for size in sorted(filter(None, lengths), reverse=True):
        room = min((room for room in rooms if room >= size), default=None)
        rooms.remove(room) if room else None
        rooms.append((room or length) - size)
    return len(rooms)


@given(st.lists(st.integers(0, 70), min_size=1, max_size=90), st.integers(1, 40))
def test_split_rows_are_the_documents_end_to_end(lengths, length):
    packed = corpus(lengths).pack(["tokens", "mask"], length, pad={"mask": -1})
    rows, joined = rows_of(packed), np.concatenate(documents_of(lengths)).tolist()
    missing = -len(joined) % length
    assert len(packed) == len(rows) == (len(joined) + missing) // length
    assert [token for row in rows for token in row["tokens"]] == joined + [0] * missing
    assert [bit for row in rows for bit in row["mask"]] == [token % 2 for token in joined] + [-1] * missing
    assert [token for row in rows for piece in pieces_of(row, length) for token in piece] == joined
    if rows:
        assert packed[-1]["tokens"].tolist() == rows[-1]["tokens"]


@given(st.lists(st.integers(0, 130), min_size=1, max_size=90), st.integers(0, 70), st.booleans())
def test_whole_documents_take_as_few_rows_as_best_fit(lengths, spare, shuffles):
    length, documents = max(*lengths, 1) + spare, corpus(lengths)
    rows = rows_of((documents.shuffle() if shuffles else documents).pack("tokens", length, split=False, pad=-5))
    pieces = [piece for row in rows for piece in pieces_of(row, length)]
    assert sorted(pieces) == [own.tolist() for own in documents_of(lengths) if len(own)]
    assert len(rows) == best_fit_rows(lengths, length)
    assert sum(row["tokens"].count(-5) for row in rows) == len(rows) * length - sum(lengths)


@pytest.mark.parametrize("shuffles", [False, True])
def test_rows_of_whole_documents_are_nearly_full_over_several_windows(shuffles):
    lengths = np.random.default_rng(0).lognormal(2.5, 1, 140_000).astype(int).clip(0, 128)
    lengths[65_536:131_072] = 0
    tokens = fl.Ragged(np.arange(lengths.sum(), dtype=np.int32), np.append(0, lengths.cumsum()))
    documents = fl.from_arrays({"tokens": tokens})
    (batch,) = (documents.shuffle() if shuffles else documents).pack("tokens", 128, split=False).batch(10**6)
    is_real = batch["segment_ids"] > 0
    assert is_real.mean() > 0.995
    assert np.array_equal(np.sort(batch["tokens"][is_real]), tokens.values)
    assert np.array_equal(
        np.sort(batch["tokens"][is_real & (batch["position_ids"] == 0)]), tokens.offsets[:-1][lengths > 0]
    )


LENGTHS = np.random.default_rng(1).integers(0, 13, 200).tolist()
EVERY_TOKEN = np.concatenate(documents_of(LENGTHS)).tolist()


def tokens_in(rows):
    return sorted(token for row in rows for token in row["tokens"] if token)


@pytest.mark.parametrize("split", [True, False])
def test_after_a_shuffle_each_pass_packs_anew(split):
    packed = corpus(LENGTHS).shuffle().pack("tokens", 32, split=split)
    loader = packed.loader(workers=2, seed=3)
    twice = rows_of(packed.repeat(2), seed=4)
    passes = [rows_of(loader), rows_of(loader), twice[: len(packed)], twice[len(packed) :]]
    assert [tokens_in(rows) for rows in passes] == [EVERY_TOKEN] * 4
    distinct = {frozenset(row["tokens"]) for rows in passes for row in rows}
    assert len(distinct) > 0.95 * 4 * len(packed)
    assert [row for batch in rows_of(packed.repeat(2).batch(7), seed=4) for row in batch["tokens"]] == [
        row["tokens"] for row in twice
    ]


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda data, _: data.split([0.7, 0.3])[0],
        lambda data, _: data.shuffle(reshuffle=False).filter(lambda i: i % 3, on="id"),
        lambda data, _: data.repeat(2).take(250),
        lambda data, _: data.map(lambda tokens: tokens[1:].tolist(), on="tokens"),
        lambda data, _: data.select("id", "tokens").map(lambda row: {"tokens": np.full(3, row["id"] * APART + 1)}),
        lambda data, _: fl.concat([data.skip(50).cast(tokens="int32"), data.take(50).shuffle(reshuffle=False)]),
        lambda data, folder: fl.convert(data, folder, shards=3).skip(3).cast(tokens="int32"),
        lambda data, folder: fl.concat([fl.convert(data.take(70), folder), data.skip(70)]),
        lambda data, folder: fl.convert(data.rename(tokens="ids"), folder).rename(ids="tokens"),
    ],
)
def test_any_fixed_documents_pack_as_their_own_list_does(arrange, split, tmp_path):
    documents = arrange(corpus(LENGTHS), tmp_path)
    listed = fl.from_arrays({"tokens": [np.asarray(row["tokens"], int) for row in documents]})
    packed = documents.pack("tokens", 16, split=split)
    assert rows_of(packed, seed=5) == rows_of(listed.pack("tokens", 16, split=split))


def test_items_may_be_arrays_and_unused_columns_are_not_read():
    frames = [np.full((length, 2), length, np.float32) for length in (3, 1, 2)]
    (row,) = rows_of(fl.from_arrays({"x": frames}).pack("x", 7, pad=0.5).select("x", "segment_ids"))
    assert row == {"x": [[3, 3]] * 3 + [[1, 1], [2, 2], [2, 2], [0.5, 0.5]], "segment_ids": [1, 1, 1, 2, 3, 3, 0]}


@pytest.mark.parametrize("split", [True, False])
def test_a_packed_mix_resumes_on_another_world_size_and_in_processes(split):
    def loaders(world, **options):
        parts = [corpus(LENGTHS).shuffle().pack("tokens", 16, split), other.pack("tokens", 16, split).shuffle()]
        mixed = fl.mix(parts, [1, 1], length=480)
        return [
            mixed.shard(rank, world).batch(4).loader(**{"workers": 0, "seed": 1} | options) for rank in range(world)
        ]

    def seen(loaders, steps=None):
        batches = (batch for loader in loaders for batch in itertools.islice(loader, steps))
        return Counter(tuple(row) for batch in batches for row in batch["tokens"].tolist())

    other = corpus(LENGTHS[:90]).map(np.negative, on="tokens").cast(tokens="int32")
    first, second = loaders(2), loaders(3)
    before = seen(first, 21)
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    assert before + seen(second) == seen(loaders(1)) == seen(loaders(1, workers=1, processes=True))


def test_a_second_process_plans_nothing_and_a_damaged_plan_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))
    lengths = np.random.default_rng(2).integers(1, 9, packing.LEAST_CACHED)
    tokens = fl.Ragged(np.arange(lengths.sum(), dtype=np.int32), np.append(0, lengths.cumsum()))
    fl.convert({"tokens": tokens, "short": fl.Ragged(tokens.values, np.arange(len(lengths) + 1))}, tmp_path / "data")
    packed = fl.open(tmp_path / "data").pack("tokens", 64, split=False)
    expected = f"{len(packed)} {packed[77]['tokens'].sum()}"
    code = """
        import sys, feedline as fl
        from feedline.combine.packing import source
        source.Packed._planned = None
        packed = fl.open(sys.argv[1]).pack("tokens", 64, split=False)
        print(len(packed), packed[77]["tokens"].sum())
    """
    assert printed_by(code, tmp_path / "data") == expected
    assert len(pickle.dumps(packed)) < 10_000
    assert len(fl.open(tmp_path / "data", cache_dir=tmp_path / "own").pack("tokens", 64, split=False)) == len(packed)
    assert len(list((tmp_path / "own").glob("*.data"))) == 1
    assert len(fl.open(tmp_path / "data").pack("short", 64, split=False)) == len(lengths) // 64
    for plan in (tmp_path / "cache").glob("*.data"):
        content = bytearray(plan.read_bytes())
        content[len(content) // 2] ^= 1
        plan.unlink()
        plan.write_bytes(content)
    again = fl.open(tmp_path / "data").pack("tokens", 64, split=False)
    assert rows_of(again.take(len(packed)).batch(10**6)) == rows_of(packed.batch(10**6))


def test_remote_rows_are_shuffled_with_locality(web, tmp_path):
    lengths = np.full(1536, 900)
    fl.convert({"tokens": documents_of(lengths)}, tmp_path / "data", shards=12)
    seen = []
    for rank in range(4):
        packed = fl.open(f"{web.url}/data", cache_dir=tmp_path / str(rank)).pack("tokens", 2048)
        own = np.concatenate([batch["tokens"].ravel() for batch in packed.shuffle().shard(rank, 4).batch(8)])
        assert (np.bincount(own[own > 0] // APART // 128, minlength=12) > 5000).sum() <= 4
        seen.append(own[own > 0])
    assert np.array_equal(np.sort(np.concatenate(seen)), np.concatenate(documents_of(lengths)))
    assert web.sent(".arrow") < 1.6 * bytes_in(tmp_path / "data")


DATA = corpus([3, 9, 2])


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: DATA.pack("tokens", 8, split=False), "record 1: 'tokens' has length 9.*split=True"),
        (lambda: DATA.map(lambda m: m[:3], on="mask").pack(["tokens", "mask"], 8), "record 1: .*equally long"),
        (lambda: DATA.pack("id", 8), "sequence of numbers"),
        (lambda: fl.from_arrays({"text": ["a b"]}).pack("text", 8), "tokenise it first"),
        (lambda: DATA.pack("mask", 8, pad=1000), "cannot hold the padding"),
        (lambda: DATA.pack("tokens", 8, pad={"masks": 0}), "unknown column 'masks'"),
        (lambda: DATA.pack("token", 8), "unknown column 'token'"),
        (lambda: DATA.rename(mask="segment_ids").pack(["tokens", "segment_ids"], 8), "rename it first"),
        (lambda: DATA.pack("tokens", 0), "at least 1"),
        (lambda: number_stream(3).pack("id", 8), "convert or cache"),
        (lambda: DATA.shard(0, 2).pack("tokens", 8), "before shard"),
        (lambda: fl.mix([DATA, DATA], [1, 1]).pack("tokens", 8), "pack each dataset"),
        (lambda: fl.concat([DATA.shuffle()]).pack("tokens", 8), "shuffle after combining"),
        (lambda: DATA.shuffle().take(2).pack("tokens", 8), "put take and repeat after"),
        (lambda: DATA.map(lambda t, rng: t, on="tokens").pack("tokens", 8), "move random maps"),
        (lambda: DATA.shuffle().pack("tokens", 8).split([0.5, 0.5]), "share records"),
    ],
)
def test_mistakes_raise_with_their_fix(mistake, fix):
    with pytest.raises(fl.UsageError, match=fix):
        list(mistake())


def test_a_document_that_fails_or_changes_length_is_named():
    sizes = [4, 4, 4]
    packed = fl.from_arrays({"id": range(3)}).map(lambda i: np.ones(sizes[i]), on="id").pack("id", 4)
    assert len(packed) == 3
    sizes[2] = 5
    with pytest.raises(fl.DataError, match="packed row 2: record 2: 'id' has length 5, but had 4"):
        list(packed)


@pytest.mark.parametrize("as_row", [list, np.array])
@pytest.mark.parametrize(("split", "expected"), [(True, [97, 98, 99, 100, 101, 0]), (False, [97, 98, 0, 99, 100, 101])])
def test_a_cache_of_a_tokenizer_s_rows_is_packed(as_row, split, expected):
    texts = fl.from_arrays({"text": ["ab", "cde"]})
    (batch,) = texts.map(lambda text: as_row([*text.encode()]), "text", "ids").cache().pack("ids", 3, split).batch(9)
    assert batch["ids"].ravel().tolist() == expected
