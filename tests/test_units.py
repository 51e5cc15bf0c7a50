import math

import numpy as np
import pytest

from remat._units import Share, parse_budget, parse_size, show_bytes, show_flops


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (2, 2),
        (8e9, 8_000_000_000),
        (np.int64(4096), 4096),
        (2**60 + 1, 2**60 + 1),
        (0.9 * 2**30, 966_367_641),
        ("2GiB", 2 * 2**30),
        ("1.5 GB", 1_500_000_000),
        ("512mib", 512 * 2**20),
        (" .5\N{NO-BREAK SPACE}KiB\n", 512),
        ("8e9", 8_000_000_000),
        ("1_000 kB", 1_000_000),
        ("4.35 GB", 4_350_000_000),  # in binary floating point this is a byte short
        (1.0, Share(1.0)),
        (np.float32(0.25), Share(0.25)),
    ],
)
def test_budgets(budget, expected):
    assert parse_budget(budget) == expected


@pytest.mark.parametrize(
    "budget",
    [
        *(
            0,
            0.0,
            -1,
            -0.5,
            math.nan,
            math.inf,
            True,
            False,
            1,
            1.5,
            "",
            "0GiB",
            "-1GiB",
            "0.5",
            "2 parsecs",
            "2G",
        ),
        *("1,500 MB", "1,5 GB", "1 500 MB", "1.2.3GB", "nan", "0%", "150%", "GiB", "9" * 5000),
    ],
    ids=lambda budget: repr(budget)[:20],
)
def test_a_bad_budget_shows_the_valid_forms(budget):
    with pytest.raises(ValueError, match=r'8e9.*"2GiB".*\(0, 1\]'):
        parse_budget(budget)


@pytest.mark.parametrize("budget", [None, [1024], b"2GiB", 2j])
def test_a_budget_of_another_type_shows_them_too(budget):
    with pytest.raises(TypeError, match='"2GiB"'):
        parse_budget(budget)


def test_a_size_cannot_be_a_share():
    with pytest.raises(ValueError, match=r"at_most=0\.5 is less than one byte"):
        parse_size(0.5, what="at_most")


def test_figures_keep_three_digits():
    assert [show_bytes(n) for n in (0, 1023, 1024, 50 * 2**30, 2**51)] == [
        "0 B",
        "1023 B",
        "1.00 KiB",
        "50.0 GiB",
        "2048 TiB",
    ]
    assert show_flops(123_456) == "123 kFLOP"
