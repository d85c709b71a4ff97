"""Installing hal leaves the machine's own torch and Triton alone."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def specifiers(extra):
    lines = PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]
    return {each.name: each.specifier for each in map(Requirement, lines)}


def test_the_ascend_extra_admits_only_the_cpu_torch_that_its_torch_npu_takes():
    needs = specifiers("ascend")
    builds = ["2.13.0", "2.13.0+cu130", "2.13.0+cpu", "2.14.0", "2.14.0+cpu"]
    assert list(needs["torch"].filter(builds)) == ["2.13.0+cpu"]
    assert list(needs["torch-npu"].filter(["2.12.0", "2.13.0", "2.14.0"])) == ["2.13.0"]


def test_no_extra_for_users_overwrites_the_triton_that_torch_brought():
    extras = PROJECT["optional-dependencies"]
    assert [extra for extra in extras if "triton" in specifiers(extra)] == ["dev"]


def test_the_offline_install_needs_no_package_and_has_the_entry_points_of_pips(python, tmp_path):
    site = tmp_path / "site"
    python("-S", ROOT / "tests" / "offline_install.py", site)
    [ours] = metadata.distributions(path=[str(site)])
    pips = metadata.distribution(PROJECT["name"])
    assert (ours.name, ours.version) == (pips.name, pips.version)
    assert set(ours.entry_points) == {
        point for point in pips.entry_points if point.group != "console_scripts"
    }
    script = "import hal, hal_drivers.cpu as cpu; print(hal.select('cpu').name, cpu.__file__)"
    assert python("-c", script, path=[site]).startswith(f"cpu {site}")
