"""A folder as users have it opens as one whole dataset, or says which parts it could mean."""

import json
import re

import pandas as pd
import pytest
from helpers import encode, picture, values_of

import feedline as fl

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


def write(folder, *names, rows=2):
    """Gives the ids in each file, which are distinct."""
    ids = {}
    for number, name in enumerate(names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (writer := WRITERS.get(path.suffix[1:])) is None:
            path.write_bytes(encode(picture(8, 8), "PNG"))
        else:
            ids[name] = list(range(number * rows, (number + 1) * rows))
            writer(pd.DataFrame({"id": ids[name], "text": [f"row {row}" for row in ids[name]]}), path)
    return ids


def named(names, suffix):
    return [f"{name}.{suffix}" for name in names.split()]


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("names", "split"),
    [
        ("en/train en/test fr/train fr/test", "train"),
        ("cola/train-0 cola/val-0 sst2/train-0", "train"),
        ("fold0/train fold0/val fold1/train fold1/val", "train"),
        ("train train_folds test", "train"),
        ("raw/reviews processed/reviews", None),
        ("v1/rows v2/rows", None),
        (f"snapshots/{'a' * 40}/rows snapshots/{'b' * 40}/rows", None),
        ("reviews reviews_clean", None),
        ("reviews_v1 reviews_v2", None),
        ("reviews reviews_10k", None),
        ("2020 2021 all", None),
        ("train-v1.1 train-v2.0 dev-v1.1", "train"),
        ("wiki-2/train-0 wiki-2/test-0 wiki-103/train-1", "train"),
        ("10k/train-0 100k/train-1", "train"),
    ],
)
def test_versions_of_a_dataset_are_not_joined(tmp_path, names, split, suffix):
    ids = write(tmp_path, *named(names, suffix))
    with pytest.raises(fl.UsageError, match="may be versions of the same records") as refusal:
        fl.open(tmp_path, split=split)
    assert values_of(eval(re.search(r"fl\.open\(.*?\)", str(refusal.value))[0])) in ids.values()
    assert sorted(values_of(fl.open(f"{tmp_path}/**/*.{suffix}"))) == list(range(2 * len(ids)))


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("names", "split"),
    [
        ("train/chunk1/example_train_0 train/chunk2/example_train_0", "train"),
        ("train train_2 train_part3", "train"),
        ("en/a fr/a", None),
        ("data/python/train-0 data/java/train-0", "train"),
        (f"{'a' * 40} {'b' * 40}", None),
        ("AAPL ALL BA C DIS F GE HD IBM", None),
        ("2020/01 2020/02 2021/01", None),
        ("large medium small", None),
        ("sample_0 sample_1", None),
        ("kind=raw/0 kind=all/0", None),
        ("final/a final/b", None),
    ],
)
def test_parts_of_a_dataset_are_joined(tmp_path, names, split, suffix):
    ids = write(tmp_path, *named(names, suffix))
    assert sorted(values_of(fl.open(tmp_path, split=split))) == list(range(2 * len(ids)))


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("pictures", ["assets/a.png", "a.png", "plots/1.png plots/2.png", "my_loss.png card.png"])
def test_the_pictures_of_a_readme_do_not_hide_the_records(tmp_path, pictures, suffix):
    (ids,) = write(tmp_path, f"data/rows.{suffix}", *pictures.split()).values()
    assert values_of(fl.open(tmp_path)) == ids


def test_pictures_with_such_names_open_if_there_is_nothing_else(tmp_path):
    write(tmp_path, "logo/1.png", "banner/logo.png", "plots/3.png")
    assert len(fl.open(tmp_path)) == 3
    write(tmp_path / "only", "logo_1.png", "logo_2.png")
    assert len(fl.open(tmp_path / "only")) == 2


@pytest.mark.parametrize("pictures", ["nike/logo.png puma/logo.png", "logo_1.png logo_2.png", "cat.png dog.png"])
def test_a_few_pictures_that_are_a_dataset_are_not_hidden_by_a_table(tmp_path, pictures):
    write(tmp_path, "notes.csv", *pictures.split())
    assert "image" in fl.open(tmp_path).schema


def write_tfrecords(folder, *names):
    fl.convert({"id": [7]}, folder / ".one", format="tfrecord")
    (one,) = (folder / ".one").glob("*.tfrecord")
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(one.read_bytes())


def test_indexes_and_logs_are_not_records(tmp_path):
    write_tfrecords(tmp_path, "train-0", "train-1")
    (tmp_path / "idx_files").mkdir()
    (tmp_path / "idx_files/train-0").write_text("0 33\n")
    assert values_of(fl.open(tmp_path)) == [7, 7]
    write_tfrecords(tmp_path / "project", "runs/first/events.out.tfevents.17.host")
    ids = write(tmp_path / "project", "rows.csv")
    assert values_of(fl.open(tmp_path / "project")) == ids["rows.csv"]


def test_a_file_whose_split_is_unclear_is_not_left_out(tmp_path):
    write_tfrecords(tmp_path, "train0a.tfrecord", "trainAb.tfrecord", "test0a.tfrecord")
    with pytest.raises(fl.UsageError, match="trainAb"):
        fl.open(tmp_path, split="train")


def test_a_numbered_set_in_two_formats_is_refused(tmp_path):
    ids = write(tmp_path, "day1.csv", "day2.parquet")
    with pytest.raises(fl.UsageError, match="of two formats"):
        fl.open(tmp_path)
    assert values_of(fl.open(tmp_path, format="csv")) == ids["day1.csv"]


def test_the_same_table_in_two_formats_is_read_once(tmp_path):
    write(tmp_path, "day1.csv", "day1.parquet", rows=5000)
    assert len(fl.open(tmp_path)) == 5000


def test_a_small_file_does_not_hide_a_large_table(tmp_path):
    write(tmp_path, "scores.parquet")
    write(tmp_path, "reviews.csv", rows=20_000)
    with pytest.raises(fl.UsageError, match=r"'scores\.parquet' and 'reviews\.csv'"):
        fl.open(tmp_path)
    assert len(fl.open(tmp_path, format="csv")) == 20_000


def test_a_side_table_does_not_hide_the_training_table(tmp_path):
    ids = write(tmp_path, "stores.parquet", "train.csv")
    with pytest.raises(fl.UsageError, match=r"'stores\.parquet' and 'train\.csv'"):
        fl.open(tmp_path)
    with pytest.raises(fl.UsageError, match=r"such as 'stores\.parquet'.* give format="):
        fl.open(tmp_path, split="train")
    assert values_of(fl.open(tmp_path, format="csv")) == ids["train.csv"]
    ids = write(tmp_path / "listed", "train_0.parquet", "train.csv")
    assert values_of(fl.open(tmp_path / "listed")) == ids["train_0.parquet"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_only_the_jobs_that_databricks_committed_are_read(tmp_path, suffix):
    old, new, more, failed = names = [f"part-00000-tid-{job}-f00d-1-c000.{suffix}" for job in range(4)]
    ids = write(tmp_path, *names)
    for job in range(4):
        (tmp_path / f"_started_{job}").touch()
    with pytest.raises(fl.DataError, match="unfinished"):
        fl.open(tmp_path)
    for job, (added, removed) in enumerate([(old, []), (new, [old]), (more, [])]):
        (tmp_path / f"_committed_{job}").write_text(json.dumps({"added": [added], "removed": removed}))
    assert values_of(fl.open(tmp_path)) == ids[new] + ids[more]
    assert values_of(fl.open(f"{tmp_path}/*.{suffix}")) == ids[old] + ids[new] + ids[more] + ids[failed]
    (tmp_path / "_committed_1").write_text('{"added": [')
    with pytest.raises(fl.DataError, match="_committed_1 is damaged"):
        fl.open(tmp_path)


@pytest.mark.parametrize("suffix", WRITERS)
def test_converting_a_split_inside_its_folder_changes_nothing(tmp_path, suffix):
    ids = write(tmp_path, *named("data/train data/test", suffix))
    fl.convert(fl.open(tmp_path, split="train").take(1), tmp_path / "shards")
    for split in ("train", "test"):
        assert values_of(fl.open(tmp_path, split=split)) == ids[f"data/{split}.{suffix}"]


def test_sparks_folders_are_splits(tmp_path):
    ids = write(tmp_path, "train.parquet/part-0.parquet", "test.parquet/part-0.parquet")
    assert values_of(fl.open(tmp_path, split="test")) == ids["test.parquet/part-0.parquet"]


def test_a_numbered_test_folder_is_no_class(tmp_path):
    write(tmp_path, "train/cat.0.png", "train/dog.0.png", "test1/1.png")
    with pytest.raises(fl.UsageError, match="holds the splits"):
        fl.open(tmp_path)
    assert len(fl.open(tmp_path, split="train")) == 2


def test_a_dataset_with_splits_is_no_class(tmp_path):
    write(tmp_path, "en/train.csv", "en/test.csv", "en/1.png", "fr/train.csv", "fr/test.csv", "fr/1.png")
    with pytest.raises(fl.UsageError, match="is no class, but a dataset"):
        fl.open(tmp_path)


def test_features_and_labels_are_not_stacked_as_rows(tmp_path):
    pd.DataFrame({"id": [1], "a": [2], "b": [3]}).to_parquet(tmp_path / "features.parquet")
    pd.DataFrame({"id": [1], "label": [0]}).to_parquet(tmp_path / "labels.parquet")
    with pytest.raises(fl.DataError, match="has other columns"):
        fl.open(tmp_path)


def test_the_hubs_splits_may_share_a_word(tmp_path):
    files = {split: f"data/{split}-00000-of-00001.parquet" for split in ("train_sft", "train_gen", "test", "test_hard")}
    ids = write(tmp_path, *files.values())
    with pytest.raises(fl.UsageError, match="holds the splits 'train_gen', 'train_sft'"):
        fl.open(tmp_path, split="train")
    for split, name in files.items():
        assert values_of(fl.open(tmp_path, split=split)) == ids[name]
