"""SpecAugment's ops, which hide a random band of a spectrogram."""

import math

from feedline.core.errors import UsageError, check_count
from feedline.core.ragged import Array
from feedline.core.random import uniform
from feedline.media.fused import AudioOp
from feedline.media.signal import Signals


class _Masking(AudioOp):
    is_random = keeps_length = True

    def __init__(self, axis: int, width: int, iid_masks: bool, p: float, mask_value: float) -> None:
        if not 0 <= p <= 1:
            raise UsageError(f"p must be from 0 to 1, not {p!r}")
        self.axis, self.width, self.iid_masks, self.p, self.mask_value = axis, width, iid_masks, p, float(mask_value)

    def transform(self, signals: Signals, keys: Array) -> Signals:
        if not signals.shape or (signals.is_waveform and signals.rates is not None):
            raise UsageError(f"{self.name} takes a spectrogram, shaped (..., frequencies, frames): put it after one")
        buffer, channels = signals.whole(), math.prod(signals.shape[:-1])
        masks = channels if self.iid_masks else 1
        draws = uniform(keys, 2 * masks).T.reshape(len(keys), masks, 2).tolist()
        for number, length in enumerate(signals.lengths.tolist()):
            values = buffer.sound(number, (channels, signals.shape[-1], length)).swapaxes(self.axis, -1)
            size = values.shape[-1]
            limit = self.width if self.p == 1 else min(self.width, int(size * self.p))
            for channel, (of_width, of_start) in enumerate(draws[number]):
                start = int(of_start * (size - of_width * limit))
                band = slice(max(start, 0), max(start + int(of_width * limit), 0))
                values[channel if self.iid_masks else slice(None), :, band] = self.mask_value
        return signals.holding(buffer, signals.shape, is_waveform=False)


class TimeMasking(_Masking):
    """Hide a random run of a spectrogram's frames. List it again for each further mask.

    Args:
        time_mask_param: The run's length is drawn evenly from 0 up to this, which it never reaches.
        iid_masks: Whether each channel gets a mask of its own. Each sound always does.
        p: Below 1, the largest share of the frames that may be hidden.
        mask_value: What the hidden values become.

    Example:
        >>> M.TimeMasking(30)(np.ones((80, 400), np.float32)).shape
        (80, 400)
    """

    def __init__(
        self, time_mask_param: int, iid_masks: bool = False, p: float = 1.0, *, mask_value: float = 0.0
    ) -> None:
        super().__init__(-1, check_count("time_mask_param", time_mask_param, least=0), iid_masks, p, mask_value)


class FrequencyMasking(_Masking):
    """Hide a random band of a spectrogram's frequencies. List it again for each further mask.

    Args:
        freq_mask_param: The band's width is drawn evenly from 0 up to this, which it never reaches.
        iid_masks: Whether each channel gets a mask of its own. Each sound always does.
        mask_value: What the hidden values become.

    Example:
        >>> M.FrequencyMasking(27)(np.ones((80, 400), np.float32)).shape
        (80, 400)
    """

    def __init__(self, freq_mask_param: int, iid_masks: bool = False, *, mask_value: float = 0.0) -> None:
        super().__init__(-2, check_count("freq_mask_param", freq_mask_param, least=0), iid_masks, 1.0, mask_value)
