"""The data that the examples share: noisy stripes that run one of four ways."""

import numpy as np

import feedline as fl
from feedline import vision as V

SIDE, CLASSES = 12, 4
#: Over all ranks. It stays the same on any number of them, so each step sees the same records.
GLOBAL_BATCH = 48
SCALE = [V.ToTensor(), V.Normalize([0.5], [0.25])]


def stripes(count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=count)
    angles, phases = labels[:, None, None] * np.pi / CLASSES, rng.uniform(0, 2 * np.pi, (count, 1, 1))
    y, x = np.mgrid[:SIDE, :SIDE]
    levels = (
        128 + 20 * np.sin(x * np.cos(angles) + y * np.sin(angles) + phases) + rng.normal(0, 45, (count, SIDE, SIDE))
    )
    return fl.from_arrays({"image": levels.clip(0, 255).astype(np.uint8), "label": labels})


def training(world=1):
    """`shard` finds the rank by itself, once the launcher has set it."""
    augment = V.RandomResizedCrop(SIDE, scale=(0.9, 1.0), ratio=(1.0, 1.0))
    return stripes(1500, seed=0).shuffle().shard().map([augment, *SCALE]).batch(GLOBAL_BATCH // world, last="drop")


def validation():
    """Neither two ranks nor three divide these evenly, and still each is counted exactly once."""
    return stripes(401, seed=1).shard().map(SCALE).batch(32)
