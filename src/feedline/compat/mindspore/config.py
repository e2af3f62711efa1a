"""The seed, and this process's place among the ranks."""

from dataclasses import dataclass

from feedline.core.errors import check_count
from feedline.engine.launcher import launched_as


@dataclass(frozen=True, eq=False)
class Seeding:
    """One call of `set_seed`. Each starts every dataset from its first epoch again."""

    seed: int


seeding = Seeding(0)


def set_seed(seed: int) -> None:
    """Ranks share each epoch's permutation, so give them all the same seed."""
    global seeding
    seeding = Seeding(check_count("seed", seed, least=0))


def get_seed() -> int:
    return seeding.seed


def get_rank() -> int:
    return launched_as()[0]


def get_group_size() -> int:
    return launched_as()[1]
