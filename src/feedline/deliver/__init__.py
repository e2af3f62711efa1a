"""Hands batches over as the arrays that the training framework wants."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.core.errors import UsageError, check_choice
from feedline.core.ragged import Ragged

OUTPUTS = ("numpy", "torch")

Batch = dict[str, Any]


def converter(output: str, device: Any) -> Callable[[Batch], Batch]:
    check_choice("output", output, OUTPUTS)
    if output == "numpy":
        if device not in (None, "cpu"):
            raise UsageError(f'NumPy arrays cannot live on {device!r}: use output="torch"')
        return lambda batch: batch
    try:
        import torch
    except ImportError:
        raise UsageError('output="torch" needs PyTorch: pip install torch') from None

    def convert(value: Any) -> Any:
        if isinstance(value, Ragged):
            return value.map_arrays(convert)
        if isinstance(value, np.ndarray | np.number | np.bool_):
            # torch shares the array's memory, provided that it is writable and runs forwards.
            shareable = np.require(np.asarray(value), requirements=("C", "W"))
            return torch.as_tensor(shareable, device=device)
        return value.to(device) if isinstance(value, torch.Tensor) and device is not None else value

    return lambda batch: {name: convert(value) for name, value in batch.items()}
