"""The bookkeeping at the sizes of real models, without their tensors."""

import itertools
import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import hal

sys.path.insert(0, str(Path(__file__).parents[2]))

from benchmarks.pool import trace
from benchmarks.pool.books import GIB, MODELS, open_books, prefill, serve, step


def fill(books, lengths, draw):
    """Admits and decodes until the pool is out of cache. Returns the share in use, and frees it."""
    running = []
    with pytest.raises(hal.OutOfCache):
        for length in lengths:
            prompt = np.full(length, draw.randrange(2**31))
            running.append(books.admit(prompt))
            while running[-1].length < length:
                step(books, [(running[-1], prompt[running[-1].length :][:2048])])
            step(books, [(sequence, [1]) for sequence in running[-20:]])
    stats = books.stats()
    draw.shuffle(running)
    return (stats.pages + stats.states) / stats.memory, running


@pytest.mark.parametrize("gib", [8, 40])
@pytest.mark.parametrize("name", MODELS)
def test_short_then_long_then_short_sequences_use_the_budget(name, gib, record_property):
    books, draw, stayed = open_books(MODELS[name].layers, gib * GIB), random.Random(0), []
    for least, most in (20, 500), (60_000, 130_000), (20, 500):
        used, running = fill(books, (draw.randint(least, most) for _ in itertools.count()), draw)
        record_property("used", round(used, 4))
        assert used >= 0.95
        for sequence in stayed + running[len(running) // 8 :]:
            books.release(sequence)
        stayed = running[: len(running) // 8]  # their pages lie all over the frames
    assert books.stats().moved


@pytest.mark.parametrize("config", [(22, 4), (5, 1), (12, 12), (7, 13)])
def test_groups_of_any_sizes_fill_their_frames(config):
    layers = {"state": hal.Mamba2(37, 64, 128, 1)}
    for count, window in zip(config, (512, None)):
        layers |= {f"{window}.{n}": hal.Attention(6, 3, 128, window=window) for n in range(count)}
    layout = open_books(layers, 4 * GIB).store.layout
    for group, grid in layout.grids.items():
        assert layout.fits({group: int(0.95 * layout.memory / grid.size)})


def test_a_common_start_outlives_a_flood_of_long_prompts():
    books, draw = open_books(MODELS["Nemotron-H 8B"].layers, 8 * GIB), np.random.default_rng(0)
    hits = []
    for _ in range(40):
        for _ in range(3):
            serve(books, draw.integers(0, 50_000, 20_000))
        prompt = np.append(np.arange(300), draw.integers(0, 50_000, 100))
        sequence = books.admit(prompt)
        hits.append(sequence.length)
        prefill(books, sequence, prompt)
        books.release(sequence)
    assert books.stats().evictions > 100 and hits[2:] == [288] * 38


def test_a_state_that_saves_little_goes_before_an_older_one_that_saves_much():
    books = open_books(MODELS["Nemotron-H 8B"].layers, 2 * GIB)
    serve(books, np.full(20_000, 0))
    for number in range(1, 25):
        serve(books, np.full(40, number))
    assert books.admit(np.full(20_000, 0)).length == 19_984
    assert books.admit(np.full(40, 1)).length == 0


def test_the_trace_benchmark_counts_hits(tmp_path):
    requests = [[0, 1, 2], [0, 1, 2, 3], [0, 4], [0, 5, 6]]
    lines = [json.dumps({"input_length": 512 * len(x) + 7, "hash_ids": [*x, 9]}) for x in requests]
    (tmp_path / "trace").write_text("\n".join(lines))
    assert trace.replay_hal(tmp_path / "trace", "Qwen3.5 4B", [40]) == [3 * 512 + 512]
