"""The transforms of arrays, of images and otherwise, where MindSpore had them in 2020."""

from feedline.compat.mindspore.transforms import *  # noqa: F403
from feedline.compat.mindspore.vision import *  # noqa: F403
