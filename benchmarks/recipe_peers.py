"""The peers on the recipes that the shared peer script lacks. `workloads.py` has the same ones in Feedline."""

import json
from functools import partial

from inputs import image_paths, write_coco
from reference import MEAN, STD, forever
from row_peers import Mapped

LEVELS = {"mean": [255 * value for value in MEAN], "std": [255 * value for value in STD]}


def torchvision_ops(recipe):
    from torchvision.transforms import v2

    crop = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    if recipe == "simclr":
        jitter, blur = v2.ColorJitter(0.8, 0.8, 0.8, 0.2), v2.GaussianBlur(23)
        return [*crop, v2.RandomApply([jitter], 0.8), v2.RandomGrayscale(0.2), v2.RandomApply([blur], 0.5)]
    if recipe == "coco":
        return [v2.RandomIoUCrop(), v2.RandomHorizontalFlip(), v2.Resize((640, 640)), v2.SanitizeBoundingBoxes()]
    return [*crop, v2.ColorJitter(0.4, 0.4, 0.4, 0.1) if recipe == "jitter" else v2.RandAugment()]


def dataloader(recipe, options, scratch, uses_pillow=False):
    """On tensors, or on Pillow's images, which are faster for some ops."""
    import torch
    from PIL import Image
    from torchvision import io, tv_tensors
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    paths, augment = image_paths(options.images), v2.Compose(torchvision_ops(recipe))
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in LEVELS.values())
    erase = v2.RandomErasing(0.25, inplace=True) if recipe == "randaugment" else lambda image: image

    def read(index):
        if uses_pillow:
            return Image.open(paths[index]).convert("RGB")
        return tv_tensors.Image(io.decode_image(io.read_file(str(paths[index])), io.ImageReadMode.RGB))

    def finish(image):
        pixels = v2.functional.pil_to_tensor(image) if uses_pillow else image.as_subclass(torch.Tensor)
        return erase(pixels.float().sub_(mean).div_(std))

    def views(index):
        image = read(index)
        return [finish(augment(image)) for _ in range(2 if recipe == "simclr" else 1)]

    load, collate = views, None
    if recipe == "coco":
        listed = json.loads(write_coco(options.images, scratch / "coco.json").read_text())["annotations"]
        boxes = torch.tensor([entry["bbox"] for entry in listed]).view(len(paths), -1, 4)
        boxes[..., 2:] += boxes[..., :2]

        def load(index):
            image = read(index)
            own = tv_tensors.BoundingBoxes(boxes[index], format="XYXY", canvas_size=v2.functional.get_size(image))
            image, objects = augment(image, {"boxes": own, "labels": torch.zeros(len(own))})
            return finish(image), {name: column.numpy() for name, column in objects.items()}

        def collate(rows):
            return torch.utils.data.default_collate([image for image, _ in rows]), [objects for _, objects in rows]

    workers = {"num_workers": options.threads, "persistent_workers": True, "collate_fn": collate}
    samples = Mapped(len(paths), load)
    return forever(torch.utils.data.DataLoader(samples, options.batch, shuffle=True, drop_last=True, **workers))


def dali(recipe, options, scratch):
    """Its colour twist is one linear map, which is less work than torchvision's four changes."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug.rand_augment import rand_augment

    paths = list(map(str, image_paths(options.images)))
    area = {"random_area": [0.08, 1.0], "random_aspect_ratio": [0.75, 4 / 3]}
    annotations = str(write_coco(options.images, scratch / "coco.json")) if recipe == "coco" else None

    def twist(image, reach, turn):
        factors = {
            name: fn.random.uniform(range=[1 - reach, 1 + reach]) for name in ("brightness", "contrast", "saturation")
        }
        return fn.color_twist(image, hue=fn.random.uniform(range=[-360 * turn, 360 * turn]), **factors)

    def finish(image, mirror=None):
        return fn.crop_mirror_normalize(image, mirror=fn.random.coin_flip() if mirror is None else mirror, **LEVELS)

    def chance(p):
        return fn.random.coin_flip(probability=p, dtype=types.DALIDataType.BOOL)

    def view(image):
        image = fn.random_resized_crop(image, size=[224, 224], **area)
        if chance(0.8):
            image = twist(image, 0.8, 0.2)
        if chance(0.2):
            image = fn.hsv(image, saturation=0.0)
        if chance(0.5):
            image = fn.gaussian_blur(image, window_size=23, sigma=fn.random.uniform(range=[0.1, 2.0]))
        return finish(image)

    def detection():
        data, boxes, labels = fn.readers.coco(
            file_root=str(options.images), annotations_file=annotations, ratio=True, ltrb=True, random_shuffle=True
        )
        limits = {"aspect_ratio": [0.5, 2.0], "thresholds": [0, 0.1, 0.3, 0.5, 0.7, 0.9], "scaling": [0.3, 1.0]}
        anchor, shape, boxes, labels = fn.random_bbox_crop(boxes, labels, bbox_layout="xyXY", num_attempts=40, **limits)
        image, mirror = fn.resize(fn.decoders.image_slice(data, anchor, shape), size=[640, 640]), fn.random.coin_flip()
        return finish(image, mirror), fn.bb_flip(boxes, ltrb=True, horizontal=mirror), labels

    @pipeline_def(batch_size=options.batch, num_threads=options.threads, device_id=None, enable_conditionals=True)
    def pipeline():
        if recipe == "coco":
            return detection()
        data, label = fn.readers.file(files=paths, labels=[0] * len(paths), random_shuffle=True)
        if recipe == "simclr":
            whole = fn.decoders.image(data)
            return view(whole), view(whole), label
        image = fn.resize(fn.decoders.image_random_crop(data, **area), size=[224, 224])
        if recipe == "jitter":
            return finish(twist(image, 0.4, 0.1)), label
        image = rand_augment(image, n=2, m=9, shape=[224, 224], interp_type=types.INTERP_NN)
        if chance(0.25):  # before normalising, where it is cheaper
            anchor, shape = (fn.random.uniform(range=bounds, shape=[2]) for bounds in ([0, 0.5], [0.15, 0.55]))
            image = fn.erase(image, anchor=anchor, shape=shape, normalized=True, axis_names="HW")
        return finish(image), label

    pipe = pipeline()
    pipe.build()
    while True:
        yield pipe.run()


PEERS = {"dali": dali, "dataloader": dataloader, "dataloader_pillow": partial(dataloader, uses_pillow=True)}
RECIPES = ("jitter", "randaugment", "simclr", "coco")
