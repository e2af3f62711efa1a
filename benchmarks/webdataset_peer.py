"""Times WebDataset on `train` from URLs, in the peers' torch environment, and prints a JSON line.

It is timed in its steady state, once its workers have started, with torchvision's fastest path.
"""

import json
import sys

import torch
from reference import BATCH, forever, rate_of
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

MEAN, STD = (255 * torch.tensor(v).view(3, 1, 1) for v in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
AUGMENT = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
SHUFFLE_BUFFER = 1000


def load(sample):
    pixels = decode_image(torch.frombuffer(bytearray(sample["jpg"]), dtype=torch.uint8), ImageReadMode.RGB)
    return AUGMENT(pixels).float().sub_(MEAN).div_(STD), int(sample["cls"])


def main(packages, threads, seconds, *urls):
    sys.path.append(packages)
    import webdataset

    torch.set_num_threads(1)
    samples = webdataset.WebDataset(list(urls), shardshuffle=len(urls)).shuffle(SHUFFLE_BUFFER).map(load)
    size = BATCH
    loader = torch.utils.data.DataLoader(
        samples, size, num_workers=int(threads), persistent_workers=True, drop_last=True
    )
    print(json.dumps({"samples_per_s": round(rate_of(forever(loader), size, float(seconds)))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
