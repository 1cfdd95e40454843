import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tuner.devices import GIB, card_name, parse_target
from tuner.errors import TuneError
from tuner.gpu import device, releases


@pytest.fixture
def amd_card(tmp_path, monkeypatch):
    """Opens a GPU that ROCm describes with this name, in a machine whose sysfs has this id."""
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    monkeypatch.setattr(device, "PCI_DEVICES", tmp_path)

    def open_card(name, pci_id=None, cus=304, bus=0x0C, index=0):
        if pci_id:
            (tmp_path / f"0000:{bus:02x}:00.0").mkdir(exist_ok=True)
            (tmp_path / f"0000:{bus:02x}:00.0/device").write_text(f"{pci_id:#06x}\n")
        found = SimpleNamespace(
            name=name,
            gcnArchName="gfx942:sramecc+:xnack-",
            multi_processor_count=cus,
            total_memory=192 * GIB,
            pci_domain_id=0,
            pci_bus_id=bus,
            pci_device_id=0,
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
        gpu = device.Gpu.__new__(device.Gpu)
        gpu.index = index
        return gpu.card

    return open_card


@pytest.mark.parametrize("name", ["", "AMD Radeon Graphics", "AMD Instinct MI325X VF"])
def test_card_is_known_by_its_pci_id_whatever_rocm_calls_it(amd_card, name):
    found = amd_card(name, 0x74A5).device
    assert (found.card, found.bandwidth_gb_s) == ("AMD Instinct MI325X", 6000)


def test_without_sysfs_the_reported_name_is_used(amd_card):
    assert amd_card("AMD Instinct MI300X OAM").device.card == "AMD Instinct MI300X"
    assert card_name("NVIDIA H100 80GB HBM3") == "NVIDIA H100 80GB HBM3"


def test_partitions_of_one_card_share_a_package(amd_card):
    first, second = (amd_card("", 0x74A1, cus=38, index=index) for index in (0, 1))
    assert first.package == second.package != amd_card("", 0x74A1, cus=38, bus=0x22).package


@pytest.mark.parametrize("target", ["gfx1250", "gfx90a:104", "sm100"])
def test_architecture_that_is_not_listed_is_refused_by_name(target):
    with pytest.raises(TuneError, match=f"GPU '{target.split(':')[0]}' is not supported"):
        parse_target(target)


def test_mi300a_is_a_target():
    assert parse_target("MI300A") == parse_target("gfx942:228")
    assert parse_target("mi300a").folder == "gfx942_cu228"


@pytest.mark.parametrize("version", ["2.9.0a0+git1c57644", "2.10.0+rocm7.2", "3.0"])
def test_supported_torch_is_taken(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    releases.require_torch()


def test_older_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.8.0+rocm6.4")
    with pytest.raises(TuneError, match=r"2\.8\.0\+rocm6\.4 is too old; install torch 2\.9"):
        releases.require_torch()


@pytest.mark.parametrize(
    "use", ["tuner.gemm", "from tuner.executors.isolated import open_bench; open_bench(0)"]
)
def test_without_torch_the_error_says_what_to_install(use):
    script = f"import sys; sys.modules['torch'] = None; import tuner; {use}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "TuneError: running kernels needs torch" in done.stderr
    assert "install torch 2.9 or newer" in done.stderr
