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


class ModelOfSeveral(Model):
    """Its `events` have the ids from each loader in a step."""

    def training_step(self, batch):
        self.events.append((self.current_epoch, [part and part["id"].tolist() for part in batch]))
        return self.weight


def fit(batches, saver=None, checkpoint=None, **options):
    return fit_model(Model(), batches.loader(seed=3, output="torch"), saver, checkpoint, **options)


def fit_several(parts, mode, saver=None, checkpoint=None):
    loaders = [part.loader(seed=3, output="torch") if isinstance(part, fl.Dataset) else part for part in parts]
    return fit_model(ModelOfSeveral(), lightning.pytorch.utilities.CombinedLoader(loaders, mode), saver, checkpoint)


def fit_model(model, loaders, saver, checkpoint, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=EPOCHS, callbacks=saver, enable_checkpointing=bool(saver), **quiet, **options
    )
    valid = fl.from_arrays({"id": [0]}).batch(1).loader(output="torch")
    trainer.fit(model, loaders, valid, ckpt_path=checkpoint)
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


MODES = pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])


def shuffled(count, size):
    return fl.from_arrays({"id": range(count)}).shuffle().batch(size)


def unsized(count, size):
    return fl.from_generator(lambda: ({"id": n} for n in range(count))).batch(size)


def after_step(events, step):
    """Lightning does not go back to validate an epoch whose last step is in the checkpoint."""
    rest = events[[at for at, (_, event) in enumerate(events) if event != "validation"][step - 1] + 1 :]
    return rest[1:] if rest[0][1] == "validation" else rest


def ids_of(events, number):
    """What one loader gave in each epoch, with the validations."""
    ids = [(epoch, [event] if event == "validation" else event[number] or []) for epoch, event in events]
    return [(epoch, n) for epoch, some in ids for n in some]


@MODES
@pytest.mark.parametrize("counts", [(12, 12), (12, 4), (8, 12)])
def test_several_loaders_resume_from_any_step(tmp_path, mode, counts):
    parts = [shuffled(count, 2) for count in counts]
    unbroken = fit_several(parts, mode, saver_to(tmp_path, every_n_train_steps=1))
    for step in range(1, len(unbroken) - EPOCHS):
        assert fit_several(parts, mode, checkpoint=tmp_path / f"step={step}.ckpt") == after_step(unbroken, step), step


@MODES
@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("on_epoch_end", [None, True, False])
def test_several_loaders_resume_with_another_batch_size(tmp_path, mode, size, on_epoch_end):
    when = {"every_n_train_steps": 1} if on_epoch_end is None else {"save_on_train_epoch_end": on_epoch_end}
    unbroken = fit_several([shuffled(12, 2), shuffled(24, 2)], mode, saver_to(tmp_path, **when))
    deciding, steps = (0, 6) if mode == "min_size" else (1, 12)
    for step in (1, steps - 2, steps + 3) if on_epoch_end is None else (steps,):
        resumed = fit_several([shuffled(12, size), shuffled(24, size)], mode, None, tmp_path / f"step={step}.ckpt")
        for number in (0, 1) if mode == "max_size" else (deciding,):
            assert ids_of(resumed, number) == ids_of(after_step(unbroken, step), number), step


def test_several_loaders_with_epochs_of_different_lengths():
    lengths = np.random.default_rng(0).integers(1, 11, 60)
    data = fl.from_arrays({"id": range(60), "tokens": [[0] * n for n in lengths]})
    batches = data.sample([1] * 60).batch_by_length("tokens", max_tokens=10)
    assert ids_of(fit_several([batches, shuffled(8, 2)], "max_size_cycle"), 0) == events_of(batches)


def test_a_short_loader_is_cycled_beside_one_with_no_length(tmp_path):
    parts = [unsized(14, 2), shuffled(6, 2)]
    unbroken = fit_several(parts, "max_size_cycle", saver_to(tmp_path, every_n_train_steps=1))
    for step in (1, 2, 3, 4, 5, 9, 12):
        resumed = fit_several(parts, "max_size_cycle", None, tmp_path / f"step={step}.ckpt")
        assert resumed == after_step(unbroken, step), step


def test_a_loader_that_ran_out_beside_one_with_no_length_is_refused(tmp_path):
    parts = [unsized(14, 2), shuffled(6, 2)]
    unbroken = fit_several(parts, "max_size", saver_to(tmp_path, every_n_train_steps=1))
    assert fit_several(parts, "max_size", None, tmp_path / "step=1.ckpt") == after_step(unbroken, 1)
    with pytest.raises(fl.UsageError, match="length="):
        fit_several(parts, "max_size", None, tmp_path / "step=5.ckpt")


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_another_size_beside_torchs_loader_is_refused(tmp_path):
    other, mode = torch.utils.data.DataLoader([{"id": 0}] * 4), "max_size_cycle"
    unbroken = fit_several([shuffled(12, 2), other], mode, saver_to(tmp_path, every_n_train_steps=1))
    assert fit_several([shuffled(12, 2), other], mode, None, tmp_path / "step=2.ckpt") == after_step(unbroken, 2)
    with pytest.raises(fl.UsageError, match="restore the sizes"):
        fit_several([shuffled(12, 4), other], mode, None, tmp_path / "step=2.ckpt")
