"""Discovery and selection, with plugins installed as a vendor's package would be."""

import json
import warnings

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
EVERYWHERE = """
from hal.plugins import Kernel, hookimpl
from hal_drivers.torch_kernels.conv import TorchConv

class Everywhere(TorchConv):
    name = "everywhere"

@hookimpl
def hal_kernels(driver):
    return [Everywhere]
"""


def explain_a_convolution():
    layers, limits = {"conv": hal.CausalConv(4, 2)}, hal.Limits(1, 4, 4)
    return hal.select("cpu").open(layers, limits, dtype=torch.float32).explain()


def toy(name, priority=1000, interface=1, reason="None"):
    return DRIVER.format(name=name, priority=priority, interface=interface, reason=reason)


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
        (toy("cpu"), "hal_drivers.cpu already has a driver named 'cpu'"),
        ("class Stop(BaseException): pass\nraise Stop('now')", "Stop: now"),
        ("def broken(:", "SyntaxError"),
        (toy("broken").replace("@hookimpl", ""), "marked with hal.plugins.hookimpl"),
        (toy("broken").replace("hal_drivers():", "hal_drivers(chip):"), "chip"),
        (toy("broken").replace("[Toy]", "Toy"), "not iterable"),
        (toy("broken").replace("[Toy]", "['toy']"), "not a subclass of Driver"),
        (toy("broken").replace("def kernels", "def kernel"), "lacks kernels"),
        (toy("broken", priority="'high'"), "needs the attribute priority"),
        (toy("broken", reason="False"), "a reason or None, not False"),
        (toy("broken", interface=2) + EVERYWHERE, "interface 2"),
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
    assert "long: torch-conv" in explain_a_convolution()


def test_an_entry_point_that_names_a_missing_attribute(install):
    install("broken", toy("broken"), attribute=":Absent")
    with pytest.raises(hal.HalError, match="has no attribute 'Absent'"):
        hal.select("broken")


def test_a_refused_driver_gives_its_cause_under_its_own_name_too(install, monkeypatch):
    install("point", toy("chip", interface=7))
    assert [d.name for d in hal.drivers() if "interface 7" in str(d.reason)] == ["point"]
    monkeypatch.setenv("HAL_DRIVER", "chip")
    with pytest.raises(hal.HalError, match="interface 7"):
        hal.select()


@pytest.mark.parametrize("order", [("a", "b"), ("b", "a")])
@pytest.mark.filterwarnings("ignore:the plugin")
def test_ties_and_repeated_names_end_alike_in_either_order(install, order):
    for name in order:
        install(name, toy(f"tie-{name}", priority=2000))
        install(f"twin_{name}", toy("twin"))
    assert hal.select().name == "tie-a"
    assert type(hal.select("twin")).__module__ == "toy_twin_a"
    with pytest.raises(hal.HalError, match="toy_twin_a already has"):
        hal.select("twin_b")


@pytest.mark.parametrize("offer", ["1 / 0", "__import__('sys').exit()", "['conv']", "[Kernel]"])
def test_a_broken_offer_of_kernels_costs_only_a_warning(install, offer):
    install("extra", EVERYWHERE.replace("[Everywhere]", offer))
    with pytest.warns(RuntimeWarning, match="no kernels from plugin 'extra'"):
        assert "long: torch-conv" in explain_a_convolution()


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the GPU would be selected")
def test_a_broken_plugin_never_means_a_quiet_cpu_run(install):
    install("chip", "raise OSError('libchip.so is missing')")
    with pytest.warns(RuntimeWarning, match="'chip' is broken.*libchip.so.*using 'cpu'"):
        assert hal.select().name == "cpu"
    with warnings.catch_warnings(action="error"):
        assert hal.select("cpu").name == hal.select(device="cpu").name == "cpu"


def test_a_driver_that_does_not_start_is_passed_over_with_a_warning(install):
    install("chip", toy("chip") + "Toy.__init__ = lambda self, device: {}['firmware']")
    with pytest.warns(RuntimeWarning, match="device for 'chip'.*firmware"):
        assert hal.select(device="cpu").name == "cpu"
    with pytest.raises(hal.HalError, match="'chip' did not start: KeyError"):
        hal.select("chip")


def test_the_doctor_gives_versions_and_the_reasons_for_the_selection(install, monkeypatch):
    install("chip", toy("chip"))
    install("broken", "print('hello')\nraise OSError('libchip.so \\x1b[2J')")
    text = CliRunner().invoke(app, ["doctor"]).stdout
    for line in (
        f"torch {torch.__version__}",
        "toy_chip 1",
        "broken (broken): toy_broken did not load: OSError: libchip.so \\x1b[2J",
        "the chip driver on cpu, because it is the best that can run here",
        "warning: the plugin 'broken' is broken",
    ):
        assert f"\n  {line}" in text
    assert "hello" not in text
    monkeypatch.setenv("HAL_DRIVER", "broken")
    done = CliRunner().invoke(app, ["doctor"])
    assert done.exit_code == 0
    assert "HAL_DRIVER=broken" in done.stdout
    assert "failed: driver 'broken' is not available" in done.stdout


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
