"""Lightning ends each epoch where the loader does: it trains on every record, and then validates."""

import numpy as np
import pytest

import feedline as fl

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")

RECORDS, EPOCHS = 24, 3
SOURCES = {
    "arrays": fl.from_arrays({"id": range(RECORDS)}).shuffle(),
    "stream": fl.from_generator(lambda: ({"id": n} for n in range(RECORDS)), length=RECORDS).shuffle(buffer=8),
}


class Model(lightning.LightningModule):
    """Its `events` are the ids that it trains on and each validation, with Lightning's number for the epoch."""

    def __init__(self):
        super().__init__()
        self.weight, self.events = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.events += [(self.current_epoch, n) for n in batch["id"].tolist()]
        return self.weight

    def validation_step(self, batch):
        self.events.append((self.current_epoch, "validation"))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(batches, saver=None, checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=EPOCHS, callbacks=saver, enable_checkpointing=bool(saver), **quiet, **options
    )
    valid = fl.from_arrays({"id": [0]}).batch(1).loader(output="torch")
    trainer.fit(model := Model(), batches.loader(seed=3, output="torch"), valid, ckpt_path=checkpoint)
    return model.events


def saver_to(folder, **when):
    return lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)


def events_of(batches):
    loader = batches.loader(seed=3)
    epochs = [[n for batch in loader for n in batch["id"].tolist()] for _ in range(EPOCHS)]
    return [(epoch, event) for epoch, ids in enumerate(epochs) for event in [*ids, "validation"]]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("size", [2, 4, 5, 12])
@pytest.mark.parametrize(
    ("when", "steps"),
    [
        ({"every_n_train_steps": 1}, [1, 5, 6, 10]),
        ({"save_on_train_epoch_end": True}, [6]),
        ({"save_on_train_epoch_end": False}, [6]),
    ],
)
def test_a_resume_with_another_batch_size(tmp_path, source, size, when, steps):
    expected = events_of(SOURCES[source].batch(4))
    assert fit(SOURCES[source].batch(4), saver_to(tmp_path, **when)) == expected
    for step in steps:
        done = 4 * step + 4 * step // RECORDS
        assert fit(SOURCES[source].batch(size), checkpoint=tmp_path / f"step={step}.ckpt") == expected[done:], step


@pytest.mark.parametrize("size", [2, 4, 12])
def test_a_resume_from_a_validation_in_mid_epoch(tmp_path, size):
    def trained(events):
        return [event for event in events if event[1] != "validation"]

    data = SOURCES["arrays"]
    unbroken = fit(data.batch(4), saver_to(tmp_path, save_on_train_epoch_end=False), val_check_interval=0.5)
    resumed = fit(data.batch(size), checkpoint=tmp_path / "step=3.ckpt", val_check_interval=0.5)
    assert trained(resumed) == trained(unbroken)[12:]
    assert resumed.count((0, "validation")) == 1


def test_a_limit_on_the_batches_still_holds(tmp_path):
    batches = SOURCES["arrays"].batch(4)
    unbroken = fit(batches, saver_to(tmp_path, every_n_train_steps=1), limit_train_batches=3)
    assert len(unbroken) == EPOCHS * 13
    assert fit(batches, checkpoint=tmp_path / "step=2.ckpt", limit_train_batches=3) == unbroken[8:]


def test_epochs_of_different_lengths(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 11, 60)
    data = fl.from_arrays({"id": range(60), "tokens": [[0] * n for n in lengths]})
    batches = data.sample([1] * 60).batch_by_length("tokens", max_tokens=10)
    loader = batches.loader(seed=3)
    steps = [sum(1 for _ in loader) for _ in range(EPOCHS)]
    assert len(set(steps)) > 1
    expected = events_of(batches)
    assert fit(batches, saver_to(tmp_path, every_n_train_steps=steps[0] + 2)) == expected
    loader.set_epoch(1)
    done = 61 + sum(len(batch["id"]) for batch in list(loader)[:2])
    assert fit(batches, checkpoint=tmp_path / f"step={steps[0] + 2}.ckpt") == expected[done:]
