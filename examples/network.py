"""The model that the PyTorch examples share."""

import torch
from stripes import CLASSES, SIDE
from torch import nn


def new_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(SIDE * SIDE, 32), nn.ReLU(), nn.Linear(32, CLASSES))


def new_optimizer(network):
    return torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9)


def loss_of(network, batch):
    return nn.functional.cross_entropy(network(batch["image"]), batch["label"])


@torch.no_grad()
def tally(network, batch):
    """How many are right, and how many there are."""
    right = network(batch["image"]).argmax(dim=1) == batch["label"]
    return torch.stack([right.sum(), right.new_tensor(len(right), dtype=torch.int64)])
