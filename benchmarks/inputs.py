"""The benchmarks' folders of images, made from the same photographs. All files are named *.JPEG, as the peers want."""

import json
import shutil

import numpy as np
from PIL import Image

#: An epoch has at least this many images, so that it hides its own start-up.
IMAGES_IN_AN_EPOCH = 4096
CAMERA, CAMERA_FILES, CAMERA_IMAGES = (4000, 3000), 16, 256
BOXES_IN_AN_IMAGE = 7  # as in COCO


def epoch_length(kind):
    return {"camera": CAMERA_IMAGES, "thumbnails": 8 * IMAGES_IN_AN_EPOCH}.get(kind, IMAGES_IN_AN_EPOCH)


def image_paths(folder, at_least=None):
    paths = sorted(folder.rglob("*.JPEG"))
    return paths * -(-(at_least or epoch_length(folder.name)) // len(paths))


def made(kind, photographs, scratch):
    """The folder of images of a `kind`."""
    if kind == "photographs":
        return photographs
    if not (folder := scratch / kind).exists():
        folder.mkdir()
        paths = sorted(photographs.rglob("*.JPEG"))
        if kind == "distinct":  # so that none is in the page cache by the time it is read again
            for number, path in enumerate(image_paths(photographs)):
                shutil.copyfile(path, folder / f"{number}.JPEG")
        elif kind == "camera":
            for number in range(CAMERA_FILES):
                mosaic(paths, number).save(folder / f"{number}.JPEG", quality=92)
        else:
            for number, path in enumerate(paths):
                resave(kind, Image.open(path).convert("RGB"), folder / f"{number}.JPEG")
    return folder


def resave(kind, image, path):
    if kind == "thumbnails":
        image.resize((64, 64)).save(path, quality=90)
    elif kind == "progressive":
        image.save(path, quality=90, progressive=True)
    else:
        image.save(path, "PNG")


def mosaic(paths, seed):
    """12 megapixels with the detail of real photographs, which enlarging one would not have."""
    whole, rng = Image.new("RGB", CAMERA), np.random.default_rng(seed)
    for top in range(0, CAMERA[1], 375):
        for left in range(0, CAMERA[0], 500):
            whole.paste(Image.open(paths[rng.integers(len(paths))]).convert("RGB").resize((500, 375)), (left, top))
    return whole


def write_coco(folder, path):
    """Random boxes on an epoch of images."""
    rng, images, boxes = np.random.default_rng(0), [], []
    for number, file in enumerate(image_paths(folder)):
        with Image.open(file) as image:
            size = np.array(image.size)
        images.append(
            {"id": number, "file_name": str(file.relative_to(folder)), "width": image.width, "height": image.height}
        )
        for _ in range(BOXES_IN_AN_IMAGE):
            sides = size * rng.uniform(0.05, 0.7, 2)
            box = [*((size - sides) * rng.random(2)), *sides]
            boxes.append({"id": len(boxes), "image_id": number, "category_id": 1, "bbox": box, "iscrowd": 0})
    path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "thing"}]}))
    return path
