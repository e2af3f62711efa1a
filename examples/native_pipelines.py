"""The pipelines of `mindspore_pipelines.py` in Feedline's own spelling. The launcher gives the rank."""

import feedline as fl
from feedline import vision as V

ROWS_IN_A_RECORD, FEATURES = 1000, 39
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TEST_COLUMNS = [f"{part}_{kind}" for part in ("source_eos", "target_sos", "target_eos") for kind in ("ids", "mask")]
TRAINING_NAMES = {
    "src": "source_eos_ids",
    "src_padding": "source_eos_mask",
    "prev_opt": "target_sos_ids",
    "target": "target_eos_ids",
    "tgt_padding": "target_eos_mask",
}


def clicks(path, batch_size=16_000, epochs=1):
    columns = ["feat_ids", "feat_vals", "label"]

    def unpack(ids, values, labels):
        return ids.values.reshape(-1, FEATURES), values.values.reshape(-1, FEATURES), labels.values.reshape(-1, 1)

    records = fl.open(path, columns=columns).shuffle().shard()
    return records.batch(batch_size // ROWS_IN_A_RECORD, last="drop").map(unpack, on=columns).repeat(epochs)


def translation_test(path, batch_size=32):
    pairs = fl.open(path, columns=TEST_COLUMNS).shard(0, 1).cast(TEST_COLUMNS, "int32")
    return pairs.batch(batch_size, last="drop", pad=dict.fromkeys(TEST_COLUMNS, 0))


def unlabelled_images(path, batch_size=64, size=(128, 128)):
    steps = [V.Decode(), V.Normalize([127.5], [127.5]), V.Resize(size, antialias=False), V.ToCHW()]
    return fl.open(path, columns="image").shuffle().shard().map(steps).batch(batch_size, last="drop")


def imagenet(path, training, batch_size=64):
    """Evaluation fills its last step, and the column `valid` marks the real rows."""
    images = fl.open(path, columns=["image", "label"])
    if training:
        images, crop = images.shuffle(), [V.RandomResizedCrop(320, antialias=False), V.RandomHorizontalFlip()]
    else:
        crop = [V.Resize((365, 365), antialias=False), V.CenterCrop(320)]
    images = images.shard().map([V.Decode(), *crop, V.ToTensor(), V.Normalize(MEAN, STD)]).cast(label="int32")
    return images.batch(batch_size, last="drop" if training else "fill")


def imagenet_in_colour(path, training, batch_size=64):
    images = fl.open(path, columns=["image", "label"])
    if training:
        images = images.shuffle()
        steps = [V.RandomResizedCrop(224, antialias=False), V.RandomHorizontalFlip(), V.ColorJitter(0.4, 0.4, 0.4)]
    else:
        steps = [V.Resize(256), V.CenterCrop(224)]
    images = images.shard().map([V.Decode(), *steps, V.ToTensor(), V.Normalize(MEAN, STD)]).cast(label="int32")
    return images.batch(batch_size, last="drop")


def translation_training(paths, batch_size=32, epochs=1):
    columns = list(TRAINING_NAMES)
    pairs = fl.open(paths, columns=columns).shard().shuffle().cast(columns, "int32").rename(TRAINING_NAMES)
    return pairs.batch(batch_size, last="drop", pad=dict.fromkeys(TRAINING_NAMES.values(), 0)).repeat(epochs)
