"""Discovery and selection, with plugins installed as a vendor's package would be."""

import json
import sys
import textwrap

import pytest
import torch
from typer.testing import CliRunner

import hal
from hal.cli import app

DRIVER = """
import hal
from hal.plugins import hookimpl
from hal_drivers.torch_kernels import KERNELS

class Toy(hal.Driver):
    name, interface, priority, device_type = {name!r}, {interface}, {priority}, "cpu"

    @classmethod
    def unavailable(cls):
        return {reason}

    def kernels(self):
        return ()

    def fallbacks(self):
        return KERNELS

@hookimpl
def hal_drivers():
    return [Toy]
"""


def toy(name, priority=1000, interface=1, reason="None"):
    return DRIVER.format(name=name, priority=priority, interface=interface, reason=reason)


@pytest.fixture
def install(tmp_path, monkeypatch):
    modules = []

    def add(name, source):
        module, folder = f"toy_{name}", tmp_path / name
        info = folder / f"{module}-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[hal]\n{name} = {module}\n")
        (folder / f"{module}.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(folder)
        modules.append(module)

    yield add
    for module in modules:
        sys.modules.pop(module, None)


@pytest.mark.parametrize("order", [("slow", "fast"), ("fast", "slow")])
def test_two_ready_drivers_are_chosen_by_priority_in_either_order(install, monkeypatch, order):
    for name in order:
        install(name, toy(name, priority={"slow": 1000, "fast": 2000}[name]))
    assert [(d.name, d.available) for d in hal.drivers()[:2]] == [("fast", True), ("slow", True)]
    assert hal.select().name == "fast"
    monkeypatch.setenv("HAL_DRIVER", "slow")
    assert hal.select().name == "slow"
    assert hal.select("cpu").name == "cpu"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libtoy.so is missing')", "libtoy.so is missing"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        (toy("broken").replace("def hal_drivers", "def hal_driver"), "unknown hook 'hal_driver'"),
        (toy("broken", interface=7), "interface 7"),
        (toy("broken", reason="1 / 0"), "ZeroDivisionError"),
        (toy("cpu"), "already has a driver named 'cpu'"),
    ],
)
@pytest.mark.filterwarnings("ignore:this machine has a device")
def test_a_broken_plugin_is_listed_and_breaks_nothing_else(install, source, cause):
    install("broken", source)
    [status] = [d for d in hal.drivers() if d.name == "broken"]
    assert not status.available
    assert cause in status.reason
    with pytest.raises(hal.HalError, match=cause):
        hal.select("broken")
    assert type(hal.select(device="cpu")).__name__ == "CpuDriver"


def test_a_device_whose_driver_cannot_run_gets_a_warning(install):
    install("chip", toy("chip", reason="'its toolkit is too old'"))
    with pytest.warns(RuntimeWarning, match="its toolkit is too old"):
        assert hal.select(device="cpu").name == "cpu"


def test_explain_shows_fallbacks_and_offered_kernels(install):
    install("chip", toy("chip"))
    install(
        "extra",
        """
        from hal.plugins import hookimpl
        from hal_drivers.torch_kernels.conv import TorchConv

        class Narrow(TorchConv):
            name = "extra-conv"

            @classmethod
            def decline(cls, setup):
                return "too wide" if setup.spec.width > 2 else None

        @hookimpl
        def hal_kernels(driver):
            return [Narrow] if driver.name == "chip" else []
        """,
    )

    def explained(name, width):
        layers, limits = {"conv": hal.CausalConv(4, width)}, hal.Limits(1, 4, 4)
        return hal.select(name).open(layers, limits, dtype=torch.float32).explain()

    assert "long: extra-conv\n" in explained("chip", 2)
    assert "long: torch-conv (fallback)\n    extra-conv declined: too wide" in explained("chip", 3)
    assert "extra-conv" not in explained("cpu", 2)


def test_bad_choices_are_refused_with_their_cause(monkeypatch):
    with pytest.raises(hal.HalError, match=r"no driver is named 'tpu'.*'cpu'"):
        hal.select("tpu")
    with pytest.raises(hal.HalError, match="'abacus' is not a device"):
        hal.select(device="abacus")
    with pytest.raises(hal.HalError, match="runs on cpu, not on meta"):
        hal.select("cpu", device="meta")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(hal.HalError, match="TRITON_INTERPRET=1"):
        hal.select("cuda", device="cpu")


def test_emulation_is_never_chosen_automatically(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert hal.select(device="cpu").name == "cpu"


def test_the_command_lists_drivers_and_keeps_a_reason_as_text(install):
    install("chip", toy("chip", reason=repr("[red]\x1b[2J")))
    listed = json.loads(CliRunner().invoke(app, ["drivers", "--json"]).stdout)
    assert {"name": "cpu", "available": True, "reason": None} in listed
    assert {"name": "chip", "available": False, "reason": "[red]\x1b[2J"} in listed
    assert "cuda" in [entry["name"] for entry in listed]
    assert "[red]\\x1b[2J" in CliRunner().invoke(app, ["drivers"]).stdout
