"""Puts hal in a folder, for `PYTHONPATH`, with nothing but the standard library.

pip would need setuptools 77 or the network, and a machine with a chip often has neither.
"""

import shutil
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def install(site: Path) -> None:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    for package, source in settings["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(ROOT / source, site / package, ignore=shutil.ignore_patterns("__pycache__"))

    project = settings["project"]
    name, version = project["name"], project["version"]
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            file.write(f"[{group}]\n")
            file.writelines(f"{point} = {target}\n" for point, target in points.items())


if __name__ == "__main__":
    install(Path(sys.argv[1]))
