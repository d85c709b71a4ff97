"""The comparison of whole models runs, at a size for a CPU."""

from dataclasses import replace
from pathlib import Path

from checkpoints import CHANGES
from engines import DEFAULTS


def test_the_benchmark_times_an_engine_and_measures_its_error(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.serving import comparison, setups

    config = CHANGES["nemotron_h"] | {"model_type": "nemotron_h"}
    options = DEFAULTS | {"max_model_len": 64, "speculative_config": setups.DRAFTS}
    small = setups.Workload(2, 5, 20, new=6)
    results = comparison.compare(
        setups.Model(config, cache_gib=0.01),
        {"hal": replace(setups.ENGINES["hal"], options=options)},
        {"small": small},
        small,
        tmp_path / "weights",
        tmp_path / "logs",
    )
    assert 0 < results["hal"].error < 1e-4  # in float32
    slower = comparison.Result({"small": 2 * results["hal"].seconds["small"]}, 0.5)
    assert "s (2.000) | 0.5000 |" in comparison.table(results | {"vllm": slower})
