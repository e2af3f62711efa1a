"""The transforms of PIL images, where MindSpore had them in 2020."""

from collections.abc import Sequence

from feedline.compat.mindspore import vision
from feedline.compat.mindspore.transforms import Compose
from feedline.compat.mindspore.vision import *  # noqa: F403

ComposeOp = Compose


class Decode(vision.Decode):  # type: ignore[no-redef]
    def __init__(self) -> None:
        super().__init__(to_pil=True)


class Normalize(vision.Normalize):  # type: ignore[no-redef]
    """It follows ToTensor, so its images are channels first."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(mean, std, is_hwc=False)
