import random

import pytest
from edgeship.rollout.waves import allowance, split


@pytest.mark.parametrize(
    ("count", "shares", "sizes"),
    [
        (100, (1, "25%", "100%"), [1, 24, 75]),
        (10, (1, "25%", "100%"), [1, 2, 7]),
        (4, (1, "25%", "100%"), [1, 1, 2]),
        (1, (1, "25%", "100%"), [1, 0, 0]),
        (10, (2,), [2, 8]),
        (100, ("7%", "100.0%"), [7, 93]),  # 0.07 * 100 is above 7 in floating point
    ],
)
def test_a_share_is_how_many_are_done_after_its_wave(count, shares, sizes):
    assert [len(wave) for wave in split(range(count), shares)] == sizes


def test_every_device_is_in_one_wave_in_order():
    rng = random.Random(0)
    for _ in range(500):
        devices = list(range(rng.randrange(40)))
        shares = [rng.choice([rng.randrange(50), f"{rng.randrange(101)}%"]) for _ in range(rng.randint(1, 5))]
        assert [device for wave in split(devices, shares) for device in wave] == devices


def test_an_allowance_rounds_down():
    assert [allowance(share, 10) for share in (0, 3, "9%", "10%", "29%")] == [0, 3, 0, 1, 2]
