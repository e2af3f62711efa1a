"""The DataLoader beside torch's own, on the same datasets and seeds."""

import gc
import inspect
import os
import pickle
import random
import threading
from functools import partial

import numpy as np
import pytest
from helpers import encode, gap, picture, printed_by
from PIL import Image, ImageFile
from torch_data import cifar, write_folder

torch = pytest.importorskip("torch")
T = pytest.importorskip("torchvision.transforms")
timm_data = pytest.importorskip("timm.data")

from torch.utils import data  # noqa: E402
from torchvision import datasets, tv_tensors  # noqa: E402
from torchvision.transforms import v2  # noqa: E402

import feedline as fl  # noqa: E402
from feedline.compat.torch import DataLoader  # noqa: E402
from feedline.conversion.crops import cache_crop_indexes  # noqa: E402
from feedline.storage.cache.disk import Cache  # noqa: E402
from feedline.vision.encoded import EncodedImages  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'pin_memory'", "ignore:.*fork")
LEVEL = 1.001 / 255


def fixed():
    return T.Compose([T.Resize(24), T.CenterCrop(20), T.ToTensor()])


def augmented():
    return T.Compose([T.RandomResizedCrop(8), T.RandomHorizontalFlip(), T.ToTensor()])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("images"))


def assert_alike(ours, theirs, within=LEVEL):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert ours.dtype == theirs.dtype
        assert ours.is_contiguous()
        assert gap(ours, theirs) <= (1 if ours.dtype == torch.uint8 else within)
    elif isinstance(ours, dict):
        assert_alike(list(ours.items()), list(theirs.items()), within)
    elif isinstance(ours, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_alike(one, other, within)
    else:
        assert ours == theirs


def epochs(kind, dataset, count=2, seed=0, **options):
    """The batches, each with a draw such as a training step would make."""
    torch.manual_seed(seed)
    loader = kind(dataset, **{name: value() if name == "generator" else value for name, value in options.items()})
    return [[batch, torch.rand(()).item()] for _ in range(count) for batch in loader]


def assert_native_and_as_torch(dataset, within=LEVEL, **options):
    explained = DataLoader(dataset, **{name: value for name, value in options.items() if name != "generator"}).explain()
    assert explained.startswith("Loads natively"), explained
    assert_alike(epochs(DataLoader, dataset, **options), epochs(data.DataLoader, dataset, **options), within)


class Lazy(data.Sampler):
    """It draws as it is asked, so its order depends on when that is. It has no length."""

    def __iter__(self):
        return (torch.randint(-12, 12, ()) for _ in range(23))


def as_dict(samples):
    return {"pixels": torch.stack([image for image, _ in samples]), "type": type(samples[0][0]), "y": samples[0][1]}


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5, "shuffle": True, "pin_memory": True},
        {"batch_size": 5, "shuffle": True, "num_workers": 2, "drop_last": True},
        {"batch_size": 5, "shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"batch_size": 5, "shuffle": True, "num_workers": 1, "generator": lambda: torch.Generator().manual_seed(1)},
        {"batch_size": 2, "sampler": Lazy(), "num_workers": 1, "prefetch_factor": 3},
        {"batch_size": 2, "sampler": Lazy()},
        {"batch_size": 4, "sampler": data.WeightedRandomSampler(range(12), 9)},
        {"batch_sampler": [[3, 3, 1], np.array([0]), torch.tensor([11, 2])]},
        {"batch_size": None},
        {"batch_size": 5, "collate_fn": as_dict},
        {"batch_size": 5, "collate_fn": list},
    ],
    ids=lambda options: "-".join(options),
)
def test_batches_order_and_the_global_generator_are_torchs(root, options):
    assert_native_and_as_torch(datasets.ImageFolder(root, fixed()), **options)


def test_every_kind_of_dataset(root, tmp_path):
    folder = datasets.ImageFolder(root, fixed(), target_transform=lambda label: {"one_hot": torch.eye(3)[label]})
    edited = datasets.ImageFolder(root, fixed())
    edited.samples = [(root / path, label / 2) for path, label in edited.samples[::-2]]
    named = datasets.ImageFolder(root, fixed(), target_transform=str)
    (tmp_path / "val").symlink_to(root)
    torch.save(({name: (name,) for name in folder.classes}, []), tmp_path / "meta.bin")
    imagenet = datasets.ImageNet(tmp_path, "val", transform=fixed())
    plain, other = (
        datasets.ImageFolder(root, fixed()),
        cifar(datasets.CIFAR100, T.Compose([T.Resize(20), T.ToTensor()])),
    )
    for dataset in (
        folder,
        edited,
        named,
        imagenet,
        cifar(datasets.CIFAR10, T.ToTensor(), targets=np.arange(10, dtype=np.int32)),
        data.random_split(plain, [7, 5])[0],
        data.Subset(data.ConcatDataset([plain, other, data.Subset(plain, torch.tensor([4, -1]))]), range(23, 2, -1)),
        timm_data.ImageDataset(str(root), transform=fixed()),
    ):
        assert_native_and_as_torch(dataset, batch_size=4, shuffle=True)
    prefetched = timm_data.ImageDataset(str(root), transform=timm_data.create_transform(20, use_prefetcher=True))
    assert_native_and_as_torch(prefetched, batch_size=4, collate_fn=timm_data.loader.fast_collate)


def test_images_keep_their_type_and_may_differ_in_size(root):
    folder = datasets.ImageFolder(root, v2.Compose([v2.ToImage(), v2.Resize(16)]))
    assert_native_and_as_torch(folder, batch_size=3, collate_fn=list)
    assert_native_and_as_torch(folder, batch_size=1)
    assert type(next(iter(DataLoader(folder, batch_size=None)))[0]) is tv_tensors.Image
    with pytest.raises(RuntimeError, match="equal size"):
        next(iter(DataLoader(folder, batch_size=3)))


def test_unusual_files_give_pillows_pixels(tmp_path, monkeypatch):
    image, exif = Image.fromarray(picture(40, 56)), Image.Exif()
    exif[0x112] = 6
    deep = Image.fromarray(picture(40, 56)[..., 0].astype(np.uint16) * 2)
    files = [
        *(encode(image.convert(mode)) for mode in ("L", "CMYK")),
        *(encode(image.convert(mode), "PNG") for mode in ("RGB", "RGBA", "P", "1", "LA")),
        *(encode(image, format, exif=exif) for format in ("JPEG", "PNG", "WEBP", "TIFF")),
        *(encode(deep, "PNG"), encode(image, "GIF"), encode(image, "BMP"), encode(image, progressive=True)),
        *(encode(image, format)[:-400] for format in ("JPEG", "PNG")),
    ]
    (tmp_path / "class").mkdir()
    for number, file in enumerate(files):
        (tmp_path / "class" / f"{number:02}.JPEG").write_bytes(file)
    folder = datasets.ImageFolder(tmp_path, T.Compose([T.CenterCrop(36), T.ToTensor()]))
    with pytest.raises(OSError, match="truncated"):
        list(DataLoader(folder, 4, num_workers=1))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    theirs = list(data.DataLoader(folder, 4))
    monkeypatch.setattr(data._utils.fetch._MapDatasetFetcher, "fetch", None)
    assert_alike(list(DataLoader(folder, 4, num_workers=1)), theirs, within=1e-6)


def test_errors_are_the_datasets_own_and_the_epoch_goes_on(tmp_path):
    folder = datasets.ImageFolder(write_folder(tmp_path), fixed())
    of_timm = timm_data.ImageDataset(str(tmp_path), transform=fixed())
    (tmp_path / "class0" / "3.jpg").unlink()
    batches = iter(DataLoader(folder, batch_sampler=[[0], [1], [12], [2]], num_workers=2))
    next(batches)
    for error in (FileNotFoundError, IndexError):
        with pytest.raises(error):
            next(batches)
    assert_alike(list(batches), list(data.DataLoader(folder, batch_sampler=[[2]])))
    assert_native_and_as_torch(of_timm, batch_size=4)  # which takes the next file instead


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_random_values_follow_torchs_seed(root, options):
    def drawn(seed, **more):
        batches = epochs(DataLoader, folder, seed=seed, sampler=[0] * 6, batch_size=3, **options, **more)
        return torch.cat([batch[0] for batch, _ in batches]).flatten(1)

    folder = datasets.ImageFolder(root, augmented())
    assert len(drawn(0).unique(dim=0)) == 12
    assert torch.equal(drawn(0), drawn(0))
    assert not torch.equal(drawn(0), drawn(1))
    with_generator = [drawn(seed, generator=lambda: torch.Generator().manual_seed(5)) for seed in (0, 1)]
    assert torch.equal(*with_generator) == bool(options)


class Repeats(data.Sampler):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __iter__(self):
        return iter([0, 0])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["rank", "process_index"])
def test_ranks_with_one_seed_augment_the_copies_of_a_record_differently(root, workers, name):
    folder = datasets.ImageFolder(root, augmented())
    first, replica, second = (
        epochs(DataLoader, folder, 1, sampler=Repeats(**{name: rank}), batch_size=2, num_workers=workers)[0][0][0]
        for rank in (0, 0, 1)
    )
    assert torch.equal(first, replica)
    assert len(torch.cat([first, second]).unique(dim=0)) == 4


def seed_by_rank(worker):
    torch.manual_seed(torch.initial_seed() + int(os.environ["RANK"]))


@pytest.mark.parametrize("case", ["plain", "no workers", "worker_init_fn", "timm"])
def test_ranks_whose_sampler_has_no_rank_differ_where_torchs_do(root, monkeypatch, case):
    transform = augmented()
    if case == "timm":
        transform = pytest.importorskip("timm.data").create_transform(16, is_training=True, hflip=0, color_jitter=None)
    folder = datasets.ImageFolder(root, transform)
    options = {"sampler": Repeats(), "batch_size": 2, "num_workers": int(case in ("plain", "worker_init_fn"))}
    options |= {"worker_init_fn": seed_by_rank} if case == "worker_init_fn" else {}
    assert DataLoader(folder, **options).explain().startswith("Loads natively")

    def drawn(kind, rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        return epochs(kind, folder, 1, **options)[0][0][0]

    for kind in (data.DataLoader, DataLoader):
        assert torch.equal(drawn(kind, 0), drawn(kind, 1)) == (case in ("plain", "no workers"))


def test_a_collate_function_draws_as_in_a_worker(root):
    def draws(samples):
        return torch.rand(()).item(), random.random(), np.random.rand()

    folder, before = datasets.ImageFolder(root, fixed()), random.getstate()
    first, again = (epochs(DataLoader, folder, batch_size=4, num_workers=1, collate_fn=draws) for _ in range(2))
    assert first == again
    assert len({value for values, _ in first for value in values}) == 18
    assert random.getstate() == before
    assert [draw for _, draw in first] == [draw for _, draw in epochs(DataLoader, folder, batch_size=4, num_workers=1)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_changes_between_epochs_are_seen(root, options):
    folder = datasets.ImageFolder(root, fixed())
    sampler = data.DistributedSampler(folder, num_replicas=2, rank=1)
    loader = DataLoader(folder, 4, sampler=sampler, **options)
    for epoch, change in enumerate(
        [
            lambda: None,
            lambda: setattr(folder.transform.transforms[1], "size", (9, 9)),
            lambda: folder.transform.transforms.append(T.Lambda(lambda image: -image)),
            lambda: setattr(folder, "transform", fixed()),
            lambda: folder.samples.reverse(),
        ]
    ):
        change()
        sampler.set_epoch(epoch)
        assert_alike(list(loader), list(data.DataLoader(folder, 4, sampler=sampler)))
    folder.transforms = None  # which still holds the first transform
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 2


def test_without_workers_changes_within_an_epoch_are_seen(root):
    def batches(kind):
        loader = kind(subset := data.Subset(folder := datasets.ImageFolder(root, Preset(fixed())), range(12)), 2)
        steps, original = folder.transform.transforms.transforms, folder.transform
        small = T.Compose([T.CenterCrop(3), T.ToTensor()])
        undone = [
            (lambda: setattr(steps[1], "size", (9, 9)), lambda size=steps[1].size: setattr(steps[1], "size", size)),
            (lambda: steps.append(T.RandomInvert(1)), steps.pop),
            (lambda: setattr(folder, "transform", small), lambda: setattr(folder, "transform", original)),
            (lambda: setattr(subset, "indices", [5] * 12), lambda: None),
        ]
        yield next(iterator := iter(loader))
        for change, undo in undone:
            change()
            yield next(iterator)
            undo()

    assert_alike(list(batches(DataLoader)), list(batches(data.DataLoader)))


class Preset:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, img):
        """As in torchvision's reference scripts."""
        return self.transforms(img)


def to_rgb(img):
    """As in CLIP."""
    return img.convert("RGB")


def test_presets_and_conversions_to_rgb_are_known_by_their_code(root):
    class Negated(Preset):
        def __call__(self, img):
            return -self.transforms(img)

    for rgb in (to_rgb, T.Lambda(to_rgb), v2.Lambda(lambda image: image.convert("RGB"))):
        folder = datasets.ImageFolder(root, Preset(T.Compose([T.Grayscale(), rgb, fixed()])))
        assert_native_and_as_torch(folder, batch_size=6)
    for transform in (
        Negated(fixed()),
        Preset(lambda image: fixed()(image)),
        T.Compose([lambda image: image.convert("HSV"), fixed()]),
        T.Compose([lambda image: image.getchannel("RGB"), fixed()]),
        T.Compose([v2.Lambda(to_rgb, torch.Tensor), fixed()]),
        T.Compose([fixed(), to_rgb]),
    ):
        assert "Falls back" in DataLoader(datasets.ImageFolder(root, transform)).explain()


class WithPaths(datasets.ImageFolder):
    def __getitem__(self, index):
        return *super().__getitem__(index), self.samples[index][0]


def seed_worker(worker_id, offset=0):
    worker_seed = torch.initial_seed() % 2**32
    np.random.seed(worker_seed + offset)
    random.seed(worker_seed)


def seed_everything(seed):
    os.environ["PYTHONHASHSEED"] = str(seed)
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = True
    torch.set_num_threads(1)


def choose_backend(worker_id):
    os.environ["BACKEND"] = str(worker_id)


def change_transform(worker_id):
    data.get_worker_info().dataset.transform = T.Compose([T.CenterCrop(4), T.ToTensor()])


def test_it_falls_back_and_says_why(root, monkeypatch):
    grey = datasets.ImageFolder(root, fixed(), loader=lambda path: Image.open(path).convert("L"))
    for dataset, options, cause in [
        (WithPaths(root, fixed()), {}, "WithPaths is a subclass of ImageFolder"),
        (grey, {}, "loader of its own"),
        (datasets.ImageFolder(root, T.Compose([augmented(), T.Lambda(torch.sqrt)])), {}, "Lambda"),
        (datasets.ImageFolder(root), {"collate_fn": len}, "PIL images"),
        (data.TensorDataset(torch.arange(5)), {}, "TensorDataset"),
        (list(range(5)), {}, "list"),
        (
            datasets.ImageFolder(root, fixed()),
            {"num_workers": 1, "worker_init_fn": change_transform},
            "change_transform",
        ),
    ]:
        assert cause in DataLoader(dataset, **options).explain()
        assert_alike(*(epochs(kind, dataset, 1, batch_size=5, **options) for kind in (DataLoader, data.DataLoader)), 0)
    folder = datasets.ImageFolder(root, fixed())
    for seeds in (seed_worker, seed_everything, partial(seed_worker, offset=1), lambda number: np.random.seed(number)):
        assert "natively" in DataLoader(folder, num_workers=1, worker_init_fn=seeds).explain()
    assert "choose_backend" in DataLoader(folder, num_workers=1, worker_init_fn=choose_backend).explain()
    monkeypatch.setattr(datasets.ImageFolder, "__getitem__", lambda self, index: index)
    assert "replaced" in DataLoader(folder).explain()


def test_it_has_torchs_arguments():
    assert issubclass(DataLoader, data.DataLoader)
    assert inspect.signature(DataLoader.__init__) == inspect.signature(data.DataLoader.__init__)


def test_threads_end_with_the_epoch_or_the_iterator(root):
    before = set(threading.enumerate())
    loader = DataLoader(datasets.ImageFolder(root, fixed()), num_workers=2)
    next(abandoned := iter(loader))
    assert len(list(finished := iter(loader))) == len(finished) == 12
    started = set(threading.enumerate()) - before
    del abandoned
    gc.collect()
    for thread in started:
        thread.join(10)
        assert not thread.is_alive()


def test_the_crop_index_is_used_and_changes_nothing(tmp_path, monkeypatch):
    (folder := tmp_path / "images" / "class").mkdir(parents=True)
    for number in range(4):
        (folder / f"{number}.jpg").write_bytes(encode(picture(200, 300, seed=number), quality=95))
    monkeypatch.chdir(tmp_path)
    dataset = datasets.ImageFolder("images", T.Compose([T.CenterCrop(40), T.ToTensor()]))
    dataset.samples = dataset.samples[:0:-1]
    cache_crop_indexes(fl.open("images").recipe.source, Cache(), workers=0, progress=False)
    # A file that is rewritten, here with another first step of quantisation, must not be given its old index.
    rewritten = bytearray((folder / "2.jpg").read_bytes())
    rewritten[rewritten.index(b"\xff\xdb") + 5] += 1
    (folder / "2.jpg").write_bytes(rewritten)
    indexed, cover = [], EncodedImages.cover
    monkeypatch.setattr(
        EncodedImages, "cover", lambda self, boxes: indexed.extend(self.indexes.lengths > 0) or cover(self, boxes)
    )
    assert_alike(list(DataLoader(dataset, 3)), list(data.DataLoader(dataset, 3)), within=1e-6)
    assert indexed == [True, False, True]


@pytest.mark.slow
def test_two_ranks_share_an_epoch(root, tmp_path):
    pytest.importorskip("accelerate")
    script = """
        import os, sys
        import accelerate, torch
        from torchvision import datasets, transforms as T
        from feedline.compat.torch import DataLoader

        def run(rank):
            os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
            os.environ |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}
            torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=rank, world_size=2)
            torch.manual_seed(0)
            folder = datasets.ImageFolder(sys.argv[1], T.Compose([T.RandomResizedCrop(4), T.ToTensor()]))
            folder.samples = [(folder.samples[0][0], number) for number in range(12)]
            torch.utils.data._utils.fetch._MapDatasetFetcher.fetch = None  # so that only native loading works
            for loader in (
                DataLoader(folder, 3, sampler=torch.utils.data.DistributedSampler(folder), num_workers=1),
                accelerate.Accelerator(cpu=True).prepare(DataLoader(folder, 3, shuffle=True, num_workers=1)),
            ):
                torch.distributed.all_gather_object(both := [None, None], list(loader))
                images, numbers = map(torch.cat, zip(*both[0], *both[1]))
                assert sorted(numbers.tolist()) == list(range(12)) and len(images.unique(dim=0)) == 12
            os.write(1, b"done ")

        torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
    """
    assert printed_by(script, root, tmp_path).split() == ["done", "done"]


@pytest.mark.slow
def test_trainers_keep_it_native(root, tmp_path):
    for name in ("accelerate", "lightning", "transformers"):
        pytest.importorskip(name)
    script = """
        import os, sys
        import accelerate, lightning, torch, transformers
        from torchvision import datasets, transforms as T
        from feedline.compat.torch import DataLoader

        folder = datasets.ImageFolder(sys.argv[1], T.Compose([T.RandomResizedCrop(4), T.ToTensor()]))
        folder.samples = [(path, number) for number, (path, _) in enumerate(folder.samples)]
        torch.utils.data._utils.fetch._MapDatasetFetcher.fetch = None  # so that only native loading works
        seen = []

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(()))

            def forward(self, x, y):
                seen.extend(y.tolist())
                return {"loss": self.weight * x.mean()}

            def training_step(self, batch, number):
                return self(*batch)["loss"]

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

            def train_dataloader(self):
                return DataLoader(folder, 4, shuffle=True, num_workers=1)

        def report(name):
            print(name, sorted(seen) == sorted([*range(12)] * 2), seen[:12] != seen[12:])
            seen.clear()

        prepared = accelerate.Accelerator(cpu=True).prepare(Model().train_dataloader())
        seen += [number for _ in range(2) for _, numbers in prepared for number in numbers.tolist()]
        report("accelerate")

        class Trainer(transformers.Trainer):
            def get_train_dataloader(self):
                collate = lambda samples: dict(zip("xy", torch.utils.data.default_collate(samples)))
                return self.accelerator.prepare(DataLoader(folder, 4, True, num_workers=1, collate_fn=collate))

        arguments = transformers.TrainingArguments(
            sys.argv[2], num_train_epochs=2, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True
        )
        Trainer(Model(), arguments, train_dataset=folder).train()
        report("transformers")

        # DDP makes Lightning rebuild the loader with a DistributedSampler, and with a worker_init_fn of its own.
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        lightning.seed_everything(0, workers=True)
        torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[2]}/store", rank=0, world_size=1)
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        (trainer := lightning.Trainer(max_epochs=2, accelerator="cpu", strategy="ddp", devices=1, **quiet)).fit(Model())
        assert isinstance(trainer.train_dataloader.sampler, torch.utils.data.DistributedSampler)
        report("lightning")
    """
    lines = printed_by(script, root, tmp_path).splitlines()
    assert [line for line in lines if line.endswith(("True", "False"))] == [
        f"{name} True True" for name in ("accelerate", "transformers", "lightning")
    ]
