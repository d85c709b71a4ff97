"""Ranks in processes of their own, on gloo and loopback."""

import json
import re
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "context_parallel.py"


@pytest.mark.parametrize(
    ("ranks", "interleave", "shares"),
    [(2, 1, [[80, 6], [79, 6]]), (4, 8, [[40, 8], [40, 4], [40, 0], [39, 0]])],
)
def test_ranks_give_the_log_probabilities_of_one_process(python, ranks, interleave, shares):
    *held, compared = python(EXAMPLE, f"--ranks={ranks}", f"--interleave={interleave}").splitlines()
    found = [re.fullmatch(r".*: (\[.*\]) tokens, (\d+) bytes", line) for line in held]
    assert [json.loads(each[1]) for each in found] == [*shares, [159, 12]]
    *sizes, alone = (int(each[2]) for each in found)
    page = alone / 11  # of 16 tokens: ten for the long text, and one for the short
    assert sizes == [page * (-(-10 // ranks) + 1)] * ranks
    assert float(compared.split()[-1]) < 1e-5


def test_the_exchanges(python):
    assert python(Path(__file__).with_name("exchanges.py")) == "checked\n"
