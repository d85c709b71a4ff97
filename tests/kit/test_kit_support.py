"""The support table says what the reports say."""

import json
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
script = runpy.run_path(str(ROOT / "benchmarks" / "support_table.py"))
summarise, render = script["summarise"], script["render"]


def test_the_page_is_the_one_that_its_data_gives():
    columns = json.loads((ROOT / "docs" / "support.json").read_text())
    assert render(columns) == (ROOT / "docs" / "support.md").read_text()


def test_a_column_shows_dtypes_fallbacks_and_failures(conformance):
    cases = "mixed_step_in_every_type/conv", "mixed_step_in_every_type/linear"
    good, bad = (vars(conformance(name, *cases)) for name in ("ignored-source", "changed-input"))
    with pytest.raises(SystemExit, match="not of a whole run"):
        summarise(good)
    good["options"]["only"] = bad["options"]["only"] = []
    page = render(dict(map(summarise, [good, bad])))
    assert "| Job | changed-input | ignored-source |" in page
    assert "| Convolution, decode | fallback | f32 bf16 f16 |" in page
    assert "| Linear attention, decode | **failed** | fallback |" in page
    assert "| ignored-source on H100 |" in render(dict([summarise(good | {"chip": "H100"})]))
    with pytest.raises(SystemExit, match="not of a whole run"):
        summarise(good | {"complete": False})
