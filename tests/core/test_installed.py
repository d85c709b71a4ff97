"""The package works where a user installs it, away from the checkout."""

import json
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TINY_LLAMA = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_generate_works_once_installed(python, tmp_path, source):
    project, site = tmp_path / "project", tmp_path / "site"
    for folder in "hal", "drivers":
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("*.pyc"))
    for file in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / file, project)
    if source == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", project)
        [target] = (project / "dist").glob("*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in ["init"], ["add", "."], ["commit", "-m", "all"]:
            subprocess.run([*git, *command], check=True, capture_output=True)
        target = f"git+{project.as_uri()}"
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"
    python("-m", "pip", "install", *offline, "--target", site, target)

    assert {path.parent.name for path in site.glob("*/py.typed")} == {"hal", "hal_drivers"}
    sources = {p.relative_to(ROOT / "drivers") for p in (ROOT / "drivers").rglob("*.py")}
    assert all((site / "hal_drivers" / path).exists() for path in sources)
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA))
    (tmp_path / "prompts").write_text('{"tokens": [1, 2, 3]}\n')
    printed = python(
        *(site / "bin" / "hal", "generate", "--model", tmp_path, "--random-weights", "--json"),
        *("--prompts-file", "prompts", "--max-new-tokens", 4, "--ignore-eos"),
        path=[site],
        PYTHONDONTWRITEBYTECODE=None,
    )
    assert len(json.loads(printed)["logprobs"]) == 4
    assert list((site / "hal" / "engines").rglob("engine.*.pyc")), "another copy ran"


def test_the_command_prints_its_version(python):
    assert python("-m", "hal", "--version") == f"hal {metadata.version('inference-hal')}\n"
