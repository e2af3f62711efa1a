"""Six input pipelines in the manner of MindSpore's model zoo.

They run on MindSpore too: replace `feedline.compat.mindspore` with `mindspore` in the imports.
"""

import io
import os

import feedline.compat.mindspore.common.dtype as mstype
import feedline.compat.mindspore.dataset as ds
from feedline.compat.mindspore.dataset import transforms, vision
from PIL import Image

ROWS_IN_A_RECORD, FEATURES = 1000, 39
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MEAN_255, STD_255 = ([255 * value for value in values] for values in (MEAN, STD))
TEST_COLUMNS = [f"{part}_{kind}" for part in ("source_eos", "target_sos", "target_eos") for kind in ("ids", "mask")]
TRAINING_NAMES = {
    "src": "source_eos_ids",
    "src_padding": "source_eos_mask",
    "prev_opt": "target_sos_ids",
    "target": "target_eos_ids",
    "tgt_padding": "target_eos_mask",
}


def clicks(path, batch_size=16_000, epochs=1, rank=0, world=1, workers=None):
    """Click-through rows, packed 1,000 to a record. Each batch of records is unpacked into rows."""
    columns = ["feat_ids", "feat_vals", "label"]

    def unpack(ids, values, labels):
        return ids.reshape(batch_size, FEATURES), values.reshape(batch_size, FEATURES), labels.reshape(batch_size, 1)

    data = ds.MindDataset(path, columns, workers, shuffle=True, num_shards=world, shard_id=rank)
    data = data.batch(batch_size // ROWS_IN_A_RECORD, drop_remainder=True)
    return data.map(unpack, input_columns=columns, num_parallel_workers=workers).repeat(epochs)


def translation_test(path, batch_size=32, workers=None):
    """Six columns of tokens, in their stored order."""
    data = ds.MindDataset(path, TEST_COLUMNS, workers, shuffle=False)
    for column in TEST_COLUMNS:
        data = data.map(transforms.TypeCast(mstype.int32), input_columns=column, num_parallel_workers=workers)
    return data.batch(batch_size, drop_remainder=True)


def unlabelled_images(path, batch_size=64, size=(128, 128), workers=None):
    """Images alone, normalised before they are resized. The launcher's variables give the shard."""
    rank, world = int(os.environ.get("RANK_ID", "0")), int(os.environ.get("RANK_SIZE", "1"))
    data = ds.MindDataset(path, ["image"], workers, shuffle=True, num_shards=world, shard_id=rank)
    steps = [vision.Decode(), vision.Normalize([127.5] * 3, [127.5] * 3), vision.Resize(size), vision.HWC2CHW()]
    data = data.map(steps, input_columns="image", num_parallel_workers=workers)
    return data.batch(batch_size, drop_remainder=True)


def imagenet(path, training, batch_size=64, rank=0, world=1, workers=None):
    """Evaluation is padded to a whole step on every rank, with white images labelled -1."""
    columns, padding = ["image", "label"], {}
    if training:
        steps = [vision.RandomCropDecodeResize(320), vision.RandomHorizontalFlip()]
    else:
        steps = [vision.Decode(), vision.Resize((365, 365)), vision.CenterCrop(320)]
        if missing := -ds.MindDataset(path, columns, workers).get_dataset_size() % (batch_size * world):
            padding = {"padded_sample": {"image": white_jpeg(), "label": -1}, "num_padded": missing}
    steps += [vision.Normalize(MEAN_255, STD_255), vision.HWC2CHW()]
    data = ds.MindDataset(path, columns, workers, shuffle=training, num_shards=world, shard_id=rank, **padding)
    data = data.map(steps, input_columns="image", num_parallel_workers=workers)
    data = data.map(transforms.TypeCast(mstype.int32), input_columns="label", num_parallel_workers=workers)
    return data.batch(batch_size, drop_remainder=True)


def imagenet_in_colour(path, training, batch_size=64, rank=0, world=1, buffer_size=1000, workers=None):
    """Training adjusts colours, and shuffles again after its maps. Evaluation resizes as Pillow does."""
    if training:
        steps = [
            vision.RandomCropDecodeResize(224),
            vision.RandomHorizontalFlip(0.5),
            vision.RandomColorAdjust(brightness=0.4, contrast=0.4, saturation=0.4),
            vision.Rescale(1 / 255, 0),
            vision.Normalize(MEAN, STD),
            vision.HWC2CHW(),
        ]
    else:
        crop = [vision.Decode(to_pil=True), vision.Resize(256), vision.CenterCrop(224)]
        steps = transforms.Compose([*crop, vision.ToTensor(), vision.Normalize(MEAN, STD, is_hwc=False)])
    data = ds.MindDataset(path, ["image", "label"], workers, shuffle=training, num_shards=world, shard_id=rank)
    data = data.map(steps, input_columns="image", num_parallel_workers=workers)
    data = data.map(transforms.TypeCast(mstype.int32), input_columns="label", num_parallel_workers=workers)
    if training:
        data = data.shuffle(buffer_size)
    return data.batch(batch_size, drop_remainder=True)


def translation_training(paths, batch_size=32, epochs=1, rank=0, world=1, workers=None):
    """Sentence pairs from a list of files, through a buffer of a twentieth of the rank's rows."""
    data = ds.MindDataset(paths, list(TRAINING_NAMES), workers, shuffle=False, num_shards=world, shard_id=rank)
    data = data.shuffle(buffer_size=max(data.get_dataset_size() // 20, 2))
    for column in TRAINING_NAMES:
        data = data.map(transforms.TypeCast(mstype.int32), input_columns=column, num_parallel_workers=workers)
    data = data.rename(list(TRAINING_NAMES), list(TRAINING_NAMES.values()))
    return data.batch(batch_size, drop_remainder=True).repeat(epochs)


def white_jpeg():
    file = io.BytesIO()
    Image.new("RGB", (320, 320), "white").save(file, "JPEG")
    return file.getvalue()
