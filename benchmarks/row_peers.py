"""The peers on the workloads of rows that the shared peer script lacks."""

import itertools

import numpy as np
from reference import BATCH, TOKEN_COLUMNS, busy_millisecond, forever, token_rows


def pad_in_numpy(rows):
    """Cast, rename and pad, vectorised by hand."""
    batch = {}
    for name, new_name in TOKEN_COLUMNS.items():
        lengths = np.array([len(row) for row in rows[name]])
        padded = np.zeros((len(lengths), lengths.max()), np.int32)
        padded[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows[name])
        batch[new_name], batch[f"{new_name}_length"] = padded, lengths
    return batch


def pad_in_torch(rows):
    """The same, as PyTorch's documentation does it."""
    import torch

    batch = {}
    for name, new_name in TOKEN_COLUMNS.items():
        batch[new_name] = torch.nn.utils.rnn.pad_sequence(rows[name], batch_first=True).int()
        batch[f"{new_name}_length"] = torch.tensor([len(row) for row in rows[name]])
    return batch


class Mapped:
    def __init__(self, length, load):
        self.length, self.load = length, load

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(index)


def dataloader(workload, workers, scratch, pad=pad_in_torch):
    import torch

    torch.set_num_threads(1)
    collate = None
    if workload == "tokens":
        table = token_rows()  # in memory and unverified, which favours the peer
        if pad is pad_in_torch:
            table = {name: list(map(torch.from_numpy, rows)) for name, rows in table.items()}
        samples = Mapped(len(table["source_ids"]), lambda i: [column[i] for column in table.values()])

        def collate(rows):
            return pad(dict(zip(table, zip(*rows, strict=True), strict=True)))

    else:
        numbers, function = np.arange(100_000), busy_millisecond if workload == "slow_map" else lambda x: x + 1
        samples = Mapped(len(numbers), lambda i: {"x": function(numbers[i])})
    options = {"num_workers": workers, "persistent_workers": workers > 0, "collate_fn": collate}
    return forever(torch.utils.data.DataLoader(samples, BATCH, shuffle=True, drop_last=True, **options))


def dataloader_numpy(workload, workers, scratch):
    return dataloader(workload, workers, scratch, pad_in_numpy)


def hfdatasets(workload, workers, scratch):
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset.from_dict(token_rows()).save_to_disk(scratch)
    rows = datasets.load_from_disk(scratch).with_format("numpy")
    for epoch in itertools.count():
        yield from map(pad_in_numpy, rows.shuffle(epoch, keep_in_memory=True).iter(BATCH, drop_last_batch=True))


PEERS = {peer.__name__: peer for peer in (dataloader, dataloader_numpy, hfdatasets)}
