import pickle
from collections import Counter

import numpy as np
import pytest
from helpers import batches_of, number_stream, numbers, real_ids, values_of
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline import vision as V

SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=8)


def labelled(sizes, seed=0):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    return fl.from_arrays({"id": np.arange(len(labels)), "label": labels}), labels


def epochs(dataset, count, column="id", seed=0):
    loader = dataset.loader(workers=0, seed=seed)
    return [values_of(loader, column) for _ in range(count)]


def flat(lists):
    return [item for each in lists for item in each]


def with_draws(dataset):
    return dataset.map(lambda _, rng: rng.random(), on="id", into="draw")


# subset


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda values: np.array(values, np.int8)])
def test_subset_keeps_the_order_given(form):
    subset = numbers(300).subset(form([7, 2, -1]))
    assert (values_of(subset), len(subset), subset[1]["id"]) == ([7, 2, 299], 3, 2)
    assert values_of(subset.subset([2, 0]).with_index(), "index") == [0, 1]


def test_subset_takes_masks_ranges_and_nothing():
    assert values_of(numbers(4).subset([True, False, False, True])) == [0, 3]
    assert values_of(numbers(9).subset(range(1, 9, 3))) == [1, 4, 7]
    assert values_of(numbers(4).subset([])) == []


def test_subset_copies_its_indices_and_pickles():
    indices = np.array([3, 1])
    subset = numbers(5).subset(indices)
    indices[:] = 0
    assert values_of(pickle.loads(pickle.dumps(subset))) == [3, 1]


@pytest.mark.parametrize("parts", [1, 2, 9])
def test_a_record_named_twice_has_draws_of_its_own(parts):
    twice = with_draws(numbers(5)).subset([1, 1, 1])
    combined = fl.concat([twice] * parts) if parts > 1 else twice
    assert len(set(values_of(combined.batch(8), "draw"))) == 3 * parts
    with pytest.raises(fl.UsageError, match="share records"):
        twice.split([0.5, 0.5])


def test_a_state_from_another_subset_is_refused():
    state = numbers(9).subset([1, 2]).loader().state_dict()
    with pytest.raises(fl.UsageError, match="other data"):
        numbers(9).subset([2, 1]).loader().load_state_dict(state)


# split


@settings(max_examples=40)
@given(SIZES, st.sampled_from([(0.9, 0.1), (0.5, 0.5), (0.6, 0.2, 0.2), (0.7, 0, 0.3)]), st.integers(0, 5))
def test_a_stratified_split_shares_every_value(sizes, fractions, seed):
    dataset, labels = labelled(sizes)
    parts = [values_of(part.batch(500)) for part in dataset.split(fractions, seed, stratify="label")]
    assert sorted(flat(parts)) == list(range(len(labels)))
    assert abs(len(parts[0]) - fractions[0] * len(labels)) <= 0.5 + 1e-9
    for part, fraction in zip(parts, fractions, strict=True):
        assert np.abs(np.bincount(labels[part], minlength=len(sizes)) - np.array(sizes) * fraction).max() < 1


@settings(max_examples=30)
@given(st.lists(st.integers(1, 12), min_size=30, max_size=60), st.integers(0, 5))
def test_a_grouped_split_keeps_each_value_in_one_part(sizes, seed):
    dataset, labels = labelled(sizes)
    parts = [values_of(part.batch(999)) for part in dataset.split([0.6, 0.2, 0.2], seed, group="label")]
    assert sorted(flat(parts)) == list(range(len(labels)))
    assert sum(len(set(labels[part])) for part in parts) == len(sizes)
    assert np.allclose([len(part) / len(labels) for part in parts], [0.6, 0.2, 0.2], rtol=0.15)


def test_a_split_by_groups_of_text_is_stratified_too():
    patients = np.arange(1000) // 5
    dataset = fl.from_arrays({"patient": [f"p{n}" for n in patients], "ill": patients < 20})
    train, valid = dataset.split([0.8, 0.2], stratify="ill", group="patient")
    assert not set(values_of(train, "patient")) & set(values_of(valid, "patient"))
    assert (sum(values_of(train, "ill")), sum(values_of(valid, "ill")), len(valid)) == (80, 20, 200)


def test_a_split_by_value_follows_its_own_seed_alone():
    dataset = labelled([50, 50])[0].shuffle()
    first, again, other = (dataset.split([0.5, 0.5], seed, stratify="label")[1] for seed in (0, 0, 1))
    assert set(values_of(first, seed=1)) == set(values_of(again, seed=2)) != set(values_of(other))


def test_a_few_large_groups_leave_no_part_empty():
    dataset = labelled([90, 5, 5])[0]
    assert all(len(part) for seed in range(10) for part in dataset.split([0.8, 0.2], seed, group="label"))
    with pytest.raises(fl.UsageError, match="no record"):
        len(labelled([9, 9])[0].split([0.4, 0.3, 0.3], group="label")[0])


# sample


@pytest.mark.parametrize("by_column", [False, True])
def test_sample_draws_in_proportion(by_column):
    weights = np.array([0, 1, 2, 0, 5, 0])
    dataset = fl.from_arrays({"id": range(6), "weight": weights})
    first, second = epochs(dataset.sample("weight" if by_column else weights, size=16_000).batch(4000), 2)
    expected = 2000 * weights
    assert (np.abs(np.bincount(first, minlength=6) - expected) <= 4 * np.sqrt(expected)).all()
    assert first != second


def test_a_state_from_other_weights_is_refused():
    loader = numbers(4).sample([1, 2, 3, 4]).loader(workers=0)
    next(iter(loader))
    with pytest.raises(fl.UsageError, match="partway"):
        numbers(4).sample([1, 2, 3, 5]).loader().load_state_dict(loader.state_dict())


# balance


def assert_no_early_repeat(ids, labels):
    for label in set(labels):
        own, size = [i for i in ids if labels[i] == label], (labels == label).sum()
        assert all(len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size))


@settings(max_examples=40)
@given(SIZES, st.sampled_from([0, 0.5, 1]), st.none() | st.integers(1, 200))
def test_balance_meets_its_shares_and_goes_on_in_the_next_epoch(sizes, power, size):
    dataset, labels = labelled(sizes)
    drawn = epochs(dataset.balance("label", power, size).batch(64), 5)
    shares = np.array(sizes) ** (1.0 - power)
    expected = shares / shares.sum() * (size or len(labels))
    for epoch in drawn:
        assert np.abs(np.bincount(labels[epoch], minlength=len(sizes)) - expected).max() < 1
    assert np.abs(np.bincount(labels[flat(drawn[:4])], minlength=len(sizes)) - 4 * expected).max() < 1
    assert_no_early_repeat(flat(drawn), labels)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda balanced: balanced.repeat(3),
        lambda balanced: balanced.shard(0, 1, size=17),
        lambda balanced: fl.concat([balanced.repeat(2)]).repeat(2),
        lambda balanced: fl.concat([fl.concat([balanced]).repeat(2)]),
        lambda balanced: fl.mix([balanced], [1], length=23),
    ],
)
def test_balance_goes_on_wherever_it_stands(wrap):
    dataset, labels = labelled([3, 41, 7])
    assert_no_early_repeat(flat(epochs(wrap(dataset.balance("label", size=10)).batch(64), 6)), labels)


def test_balance_takes_text_and_tensors_and_reads_no_other_column():
    dataset = fl.from_arrays({"id": range(100), "kind": ["a"] * 97 + ["b", "c", None]})
    broken = dataset.map(lambda _: 1 / 0, on="id", into="image").shuffle().balance("kind").select("kind")
    assert set(Counter(values_of(broken, "kind")).values()) == {25}
    torch = pytest.importorskip("torch")
    tensors = fl.from_items([{"label": torch.tensor(int(n < 2))} for n in range(20)])
    assert sum(values_of(tensors.balance("label"), "label")) == 10


def test_balance_gives_every_rank_every_value_and_another_order_for_each_seed():
    dataset = labelled([1900, 100])[0].balance("label")
    for rank in range(2):
        assert 440 < sum(values_of(dataset.shard(rank, 2).batch(500), "label")) < 560
    assert values_of(dataset.batch(999), seed=0) != values_of(dataset.batch(999), seed=1)


# repeat(each=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers(30),
        lambda: numbers(30).shuffle(),
        lambda: numbers(300).shuffle(locality=1),
        lambda: numbers(30).shuffle().repeat(2),
        lambda: fl.concat([numbers(30).shuffle(), numbers(9).shuffle()]),
        lambda: fl.mix([numbers(30).shuffle(), numbers(9).shuffle()], [1, 1]),
        lambda: number_stream(30).shuffle(buffer=8),
    ],
)
def test_each_record_comes_in_a_row_with_draws_of_its_own(make):
    dataset = with_draws(make())
    repeated = dataset.repeat(3, each=True).batch(50)
    for once, thrice in zip(epochs(dataset.batch(50), 2), epochs(repeated, 2), strict=True):
        assert thrice == np.repeat(once, 3).tolist()
    draws = values_of(repeated, "draw")
    assert len(set(draws)) == len(draws)


def test_repeated_packed_rows_are_the_same_rows():
    rows = fl.from_arrays({"tokens": [[n] * (n % 5 + 1) for n in range(30)]}).shuffle().pack("tokens", 8)
    assert batches_of(rows.repeat(2, each=True), "tokens")[1::2] == batches_of(rows, "tokens")


def test_copies_go_to_several_ranks_unless_the_shard_comes_first():
    dataset = numbers(6).shuffle()
    assert values_of(dataset.repeat(2, each=True).shard(1, 2)) == values_of(dataset)
    assert values_of(dataset.shard(1, 2).repeat(2, each=True)) == np.repeat(values_of(dataset)[1::2], 2).tolist()
    first, again, *_ = batches_of(dataset.batch(2).repeat(2, each=True))
    assert first == again


# batch_by


@settings(max_examples=40)
@given(SIZES, st.integers(1, 9), st.integers(1, 3), st.sampled_from(["partial", "fill", "drop"]))
def test_batches_hold_one_value(sizes, size, world, last):
    dataset, labels = labelled([*sizes, 27])
    assume(size > 2 or last != "partial" or world == 1)  # tiny batches cannot be cut to give the ranks equal steps
    chains = [dataset.shuffle().shard(rank, world).batch_by("label", size, last=last) for rank in range(world)]
    ranks = [list(chain.loader(workers=0, seed=0)) for chain in chains]
    batches = flat(ranks)
    assert len(set(map(len, ranks))) == 1
    assert all(len(set(batch["label"])) == 1 for batch in batches)
    assert all(len(batch["id"]) == size or (last == "partial" and len(batch["id"]) < size) for batch in batches)
    ids = real_ids(batches)
    assert len(set(ids)) == len(ids)
    full = sum(count // size for count in [*sizes, 27]) // world * world
    assert len(ids) == (full * size if last == "drop" else len(labels))


@settings(max_examples=60)
@given(st.lists(st.integers(1, 40), min_size=4, max_size=12), st.integers(1, 4), st.integers(1, 4))
def test_batches_of_groups_hold_distinct_values(sizes, values, per_group):
    dataset, labels = labelled(sizes)
    batches = batches_of(dataset.batch_by("label", values * per_group, per_group=per_group))
    for batch in batches:
        groups = labels[batch].reshape(values, per_group)
        assert (groups == groups[:, :1]).all()
        assert len(set(groups[:, 0])) == values
    counts = Counter(flat(batches))
    assert all(count == 1 or sizes[labels[i]] < per_group for i, count in counts.items())
    groups = np.maximum(np.array(sizes) // per_group, 1)
    assert np.minimum(groups, len(batches) + 1).sum() < (len(batches) + 1) * values  # no more batches could be made


def test_batches_of_groups_hold_every_record_where_they_can_and_differ_by_epoch():
    first, second = epochs(labelled([8] * 12)[0].batch_by("label", 16, per_group=4), 2)
    assert sorted(first) == sorted(second) == list(range(96))
    assert first != second


def test_buckets_give_dense_batches_each_of_its_own_shape():
    shapes = [(8, 12), (12, 8), (5, 5)]
    buckets = [0, 1] * 200 + [2] * 3  # the last is too rare to be among the probed records
    rng = np.random.default_rng(0)
    dataset = fl.from_arrays({"bucket": buckets, "tokens": [[1] * rng.integers(1, 9) for _ in buckets]})
    dataset = dataset.map(lambda bucket: np.full((*shapes[bucket], 3), bucket, np.uint8), on="bucket", into="image")
    for batch in dataset.map(V.ToCHW()).shuffle().batch_by("bucket", 16).loader(workers=2):
        bucket = batch["bucket"][0]
        assert batch["image"].shape == (len(batch["bucket"]), 3, *shapes[bucket])
        assert (batch["image"] == bucket).all()
        assert isinstance(batch["tokens"], fl.Ragged)


def test_a_stray_shape_in_a_bucket_is_an_error_with_its_fix():
    dataset = fl.from_arrays({"bucket": [0] * 50, "points": [np.zeros((1 + (n == 7), 4)) for n in range(50)]})
    with pytest.raises(fl.UsageError, match="dense="):
        list(dataset.batch_by("bucket", 10))
    assert all(isinstance(batch["points"], fl.Ragged) for batch in dataset.batch_by("bucket", 10, dense=[]))


def test_objects_stay_ragged_where_most_images_have_one():
    counts = [1 + (n == 7) - (n == 31) for n in range(50)]
    shapes = {"boxes": (4,), "masks": (6, 6), "labels": (), "iscrowd": ()}
    objects = {name: [np.ones((count, *shape)) for count in counts] for name, shape in shapes.items()}
    dataset = fl.from_arrays({"bucket": [0] * 50, **objects})
    batches = list(dataset.batch_by("bucket", 10))
    for name in shapes:
        assert [count for batch in batches for count in batch[name].lengths] == counts
    assert next(iter(dataset.take(5).batch_by("bucket", 5, dense=["boxes"])))["boxes"].shape == (5, 1, 4)


# All of them

CHAINS = {
    "subset": lambda ds, shard: shard(ds.subset(np.arange(90) * 7 % 60).shuffle()).batch(4),
    "split": lambda ds, shard: shard(ds.split([0.9, 0.1], stratify="label")[0].shuffle()).batch(4),
    "sample": lambda ds, shard: shard(ds.sample(np.arange(100))).batch(4),
    "balance": lambda ds, shard: shard(ds.balance("label").shuffle()).batch(4),
    "each": lambda ds, shard: shard(ds.shuffle().repeat(3, each=True)).batch(4),
    "buckets": lambda ds, shard: shard(ds.balance("label")).batch_by("label", 4),
    "groups": lambda ds, shard: shard(ds).batch_by("label", 4, per_group=2),
}


@pytest.mark.parametrize("name", CHAINS)
def test_ranks_take_equal_steps_and_resume_on_another_world_size(name):
    def loaders(world):
        dataset = with_draws(labelled([50, 30, 13, 7])[0])
        chains = [CHAINS[name](dataset, lambda ds, rank=rank: ds.shard(rank, world)) for rank in range(world)]
        return [chain.loader(workers=rank % 2, seed=3) for rank, chain in enumerate(chains)]

    def draws(batches):
        return sorted(draw for batch in batches for draw in batch["draw"].tolist())

    whole = [(list(loader), list(loader))[1] for loader in loaders(3)]
    assert len(set(map(len, whole))) == 1
    rest = draws(batch for own in whole for batch in own[3:])
    assert len(set(rest)) == len(rest)

    stopped = loaders(3)[0]
    stopped.set_epoch(1)
    for _ in zip(range(3), stopped, strict=False):
        pass
    for world in (3, 1):
        resumed = loaders(world)
        for loader in resumed:
            loader.load_state_dict(stopped.state_dict())
        found = draws(batch for loader in resumed for batch in loader)
        assert found == rest or (name == "groups" and world == 1 and set(rest) < set(found))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ds: ds.subset([10]), "out of range"),
        (lambda ds: ds.subset([0.5]), "integers"),
        (lambda ds: ds.subset([True]), "mask"),
        (lambda ds: ds.shuffle().subset([0]), "subset first"),
        (lambda ds: fl.mix([ds, ds], [1, 1]).subset([0]), "subset first"),
        (lambda ds: ds.shard(0, 2).subset([0]), "before shard"),
        (lambda ds: ds.sample([1, 2]), "2 weights for 10"),
        (lambda ds: ds.sample([-1] * 10), "0 or more"),
        (lambda ds: ds.sample([0] * 10), "above 0"),
        (lambda ds: ds.shuffle().sample([1] * 10), "leave the shuffle out"),
        (lambda ds: list(ds.map(lambda n: n - 3, on="id").sample("id")), "record 0: 'id' is -3"),
        (lambda ds: list(ds.map(str, on="id").sample("id")), "use balance"),
        (lambda ds: ds.balance("lable"), "lable"),
        (lambda ds: ds.balance("label", -1), "power"),
        (lambda ds: ds.balance("label").split([0.5, 0.5]), "share records"),
        (lambda ds: ds.balance("label").skip(1), "before them"),
        (lambda ds: ds.balance("label")[0], "no ds"),
        (lambda ds: ds.balance("label").shard(0, 2, mode="stick"), "global"),
        (lambda ds: ds.repeat(2).balance("label"), "before repeat"),
        (lambda ds: list(with_draws(ds).balance("draw")), "random maps"),
        (lambda ds: list(fl.from_arrays({"tags": [[1], [1, 2]]}).balance("tags")), "one value in each row"),
        (lambda ds: ds.repeat(each=True), "count"),
        (lambda ds: ds.repeat(2, each=True).split([0.5, 0.5]), "share records"),
        (lambda ds: ds.batch_by("label", 5, per_group=2), "multiple"),
        (lambda ds: list(ds.batch_by("label", 6, per_group=2)), "only 2"),
        (lambda ds: number_stream(3).balance("id"), "random access"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(fl.FeedlineError, match=message):
        mistake(labelled([5, 5])[0])


@pytest.mark.parametrize("fractions", [[0.8, 0.1, 0.1], [0.5, 0.25, 0.25], [0.2] * 5, [0.7, 0, 0.3]])
@pytest.mark.parametrize("each", [1, 2, 3, 5, 7])
def test_rare_values_do_not_skew_the_sizes_of_parts(fractions, each):
    dataset = fl.from_arrays({"label": np.arange(2100) // (5 * each), "group": np.arange(2100) // 5})
    by_record = dataset.subset(range(0, 2100, 5)).split(fractions, stratify="label")
    assert np.allclose(list(map(len, by_record)), np.multiply(fractions, 420), rtol=0, atol=1)
    by_group = dataset.split(fractions, stratify="label", group="group")
    assert np.allclose(list(map(len, by_group)), np.multiply(fractions, 2100), rtol=0, atol=5)


def test_a_bucket_that_changes_between_reads_is_refused():
    draws = np.random.default_rng(0)
    dataset = fl.from_arrays({"id": np.arange(64)}).map(lambda _: int(draws.integers(4)), on="id", into="bucket")
    with pytest.raises(fl.UsageError, match="has changed since batch_by"):
        list(dataset.batch_by("bucket", 8))
