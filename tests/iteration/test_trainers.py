"""Resuming under Accelerate and Hugging Face's Trainer, against their own unbroken runs."""

import numpy as np
import pytest
from helpers import number_stream, numbers

import feedline as fl

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
accelerate = pytest.importorskip("accelerate")


@pytest.mark.parametrize("source", [numbers(20).shuffle(), number_stream(20).shuffle(buffer=8)])
@pytest.mark.parametrize("skipped", [0, 3, 5])
def test_skip_first_batches_seeks(source, skipped):
    read = []
    data = source.map(lambda i: read.append(int(i)) or i, on="id").cast({"id": fl.Field("int64")}).batch(4)
    unbroken, resumed = (data.loader(seed=1, workers=0, output="torch") for _ in range(2))
    epochs = [[batch["id"].tolist() for batch in unbroken] for _ in range(3)]
    resumed.set_epoch(1)
    read.clear()
    generator = torch.get_rng_state()
    assert [batch["id"].tolist() for batch in accelerate.skip_first_batches(resumed, skipped)] == epochs[1][skipped:]
    assert read == np.ravel(epochs[1][skipped:]).tolist()
    assert torch.equal(torch.get_rng_state(), generator)
    assert [batch["id"].tolist() for batch in resumed] == epochs[2]


@pytest.mark.parametrize(("accumulation", "checkpoints"), [(1, (3, 10, 17)), (3, (2, 4, 7))])
def test_the_trainer_resumes_exactly(tmp_path, accumulation, checkpoints):
    transformers = pytest.importorskip("transformers")
    read, seen = [], []
    data = fl.from_arrays({"x": np.arange(39.0, dtype=np.float32)}).map(lambda x: read.append(x) or x, on="x")

    class Model(torch.nn.Linear):
        def forward(self, x):
            seen.append(x.tolist())
            return {"loss": super().forward(torch.nn.functional.dropout(x[:, None])).square().mean()}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return data.cast({"x": fl.Field("float32")}).shuffle().shard().batch(4).loader(output="torch")

    def train(checkpoint):
        read.clear()
        seen.clear()
        torch.manual_seed(0)
        options = {"num_train_epochs": 3, "gradient_accumulation_steps": accumulation, "save_steps": 1}
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True, disable_tqdm=True, **options)
        Trainer(model := Model(1, 1), arguments, train_dataset=data).train(resume_from_checkpoint=checkpoint)
        return list(seen), model.weight.item()

    batches, weight = train(None)
    for step in checkpoints:
        epochs, updates = divmod(step, -(-10 // accumulation))
        rest = batches[10 * epochs + updates * accumulation :]
        assert train(f"{tmp_path}/checkpoint-{step}") == (rest, weight)
        assert len(read) == sum(map(len, rest))


def test_the_trainer_predicts_each_record_once_and_in_order_or_refuses(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    data = fl.from_arrays({"x": np.arange(11.0, dtype=np.float32)})

    class Model(torch.nn.Linear):
        def forward(self, x, valid=None):
            return {"logits": x}

    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True, disable_tqdm=True)
    trainer = transformers.Trainer(Model(1, 1), arguments)
    assert trainer.predict(data).predictions.tolist() == list(range(11))
    trainer.get_test_dataloader = lambda batches: batches.loader(output="torch")
    assert trainer.predict(data.shard().batch(4)).predictions.tolist() == list(range(11))
    with pytest.raises(fl.UsageError, match="eval_dataset=ds"):
        trainer.predict(data.shard().batch(4, last="fill"))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for batches in (data.shard().batch(4), data.shard(0, 1).batch(4)):
        with pytest.raises(fl.UsageError, match="eval_dataset=ds"):
            trainer.predict(batches)


@pytest.mark.parametrize("source", [numbers(20).shuffle().repeat(), number_stream(12).shuffle(buffer=4)])
@pytest.mark.parametrize("stop", [1, 4, 8])
def test_lightning_resumes_a_loader_with_no_length_exactly(tmp_path, source, stop):
    lightning, seen = pytest.importorskip("lightning"), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            seen.append(batch["id"].tolist())
            return self.weight

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(**arguments):
        seen.clear()
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=stop, save_top_k=-1)
        trainer = lightning.Trainer(accelerator="cpu", max_steps=11, logger=False, callbacks=saver)
        trainer.fit(Model(), source.batch(2).loader(seed=3, output="torch"), **arguments)
        return list(seen)

    unbroken = fit()
    assert fit(ckpt_path=tmp_path / f"step={stop}.ckpt") == unbroken[stop:]


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def updates(accelerator, loader, during=lambda: None):
    """Whether each step of two epochs updates the weights."""
    found = []
    for _ in range(2):
        for _ in loader:
            during()
            with accelerator.accumulate():
                found.append(accelerator.sync_gradients)
    return found


def torchs_own(accelerator, steps):
    return accelerator.prepare(torch.utils.data.DataLoader(range(steps)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "batches",
    [
        numbers(19).shuffle().batch(4),
        numbers(23).batch(4, last="drop"),
        numbers(4).batch(4).repeat(5),
        numbers(40).batch(4).take(5),
        number_stream(20).batch(4),
        number_stream(23).batch(4, last="drop"),
        number_stream(40).take(20).batch(4),
        number_stream(4).batch(4).repeat(5),
        number_stream(20, length=20).batch(4),
    ],
)
def test_accumulate_updates_on_an_epochs_last_step(accelerator, batches, workers):
    expected = updates(accelerator, torchs_own(accelerator, 5))
    assert expected == [False, False, True, False, True] * 2
    assert updates(accelerator, batches.loader(output="torch", workers=workers)) == expected
    assert not accelerator.gradient_state.in_dataloader


def test_accumulate_after_a_seek(accelerator):
    loader = numbers(20).batch(4).loader(output="torch")
    loader.seek(3)
    assert updates(accelerator, loader) == [False, True, False, False, True, False, True]


def test_other_loaders_do_not_hide_or_fake_the_end(accelerator):
    valid = numbers(2).batch(2).loader(output="torch")
    train = numbers(20).batch(4).loader(output="torch")
    expected = updates(accelerator, torchs_own(accelerator, 5))
    assert updates(accelerator, train, lambda: list(valid)) == expected
    # Its every batch is the last of an epoch, and its iterator stays open.
    extra = (batch for _ in range(99) for batch in valid)
    assert updates(accelerator, torchs_own(accelerator, 5), lambda: next(extra)) == expected


def test_an_open_peek_does_not_hide_the_end(accelerator):
    loader = numbers(20).batch(4).loader(output="torch")
    next(peek := iter(loader))
    assert updates(accelerator, loader) == [False, False, True, False, True] * 2
    peek.close()


def test_the_last_batch_is_gathered_whole(accelerator):
    loader = numbers(7).batch(4).loader(output="torch")
    assert [n for batch in loader for n in accelerator.gather_for_metrics(batch["id"]).tolist()] == list(range(7))
