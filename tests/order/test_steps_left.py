"""The steps that a schedule says are left, against those that a resumed loader takes."""

import pytest

import feedline as fl

ROWS = fl.from_arrays({"tokens": [[0] * (1 + n % 7) for n in range(53)]}).shuffle()
STREAM = fl.from_generator(lambda: ({"id": n} for n in range(53)), length=53).shuffle(buffer=8)
ORDERS = {
    "partial": lambda world, size: ROWS.shard(0, world).batch(size),
    "drop": lambda world, size: ROWS.shard(0, world).batch(size, last="drop"),
    "fill": lambda world, size: ROWS.shard(0, world).batch(size, last="fill"),
    "stick": lambda world, size: ROWS.shard(0, world, mode="stick").batch(size),
    "passes": lambda world, size: ROWS.shard(0, world).batch(size).repeat(3),
    "lengths": lambda world, size: ROWS.shard(0, world).batch_by_length("tokens", max_tokens=14),
    "shuffled batches": lambda world, size: ROWS.shard(0, 2).batch(4).shuffle(),
    "stream": lambda world, size: STREAM.shard(0, world).batch(size),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("world", "size"), [(1, 3), (2, 4), (3, 2)])
def test_steps_left(order, world, size):
    saved = ORDERS[order](2, 4).loader(seed=0, workers=0)
    for state in [saved.state_dict() for _ in saved][:-1]:
        resumed = ORDERS[order](world, size).loader(workers=0)
        resumed.load_state_dict(state)
        assert resumed._schedule.steps_left(resumed._upcoming) == sum(1 for _ in resumed)
