"""The checks of nvcc's reports and of the kernels' instructions, and the simulator's conformance tests."""

import runpy
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
check_cuda = runpy.run_path(str(ROOT / "tools" / "check_cuda.py"))
REPORT = """ptxas info    : Function properties for {}
    48 bytes stack frame, {} bytes spill stores, 48 bytes spill loads
ptxas info    : Used 128 registers, used 1 barriers
"""
SERIALIZED = "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized"


def test_a_spill_in_a_main_kernel_a_warning_and_a_serialized_wgmma_are_faults():
    check = check_cuda["check_report"]
    assert list(check(REPORT.format("_Z4normv", 48))) == ["norm spills 48 bytes"]
    assert not list(check(REPORT.format("_Z4normv", 0) + REPORT.format("_Z10norm_plainv", 48)))
    assert len(list(check(f"{SERIALIZED}\nnorm.cu(3): warning #177-D: unused\n"))) == 2


@pytest.mark.parametrize(
    ("code", "faults"),
    [("LDG.E.128 STG.E.128", 0), ("LDG.E.64 STG.E.128", 1), ("LDG.E.128 STG.E.U16", 2), ("LDG.E.128 STG.E.128 STL", 1)],
)
def test_narrow_accesses_in_a_memory_bound_kernel_are_faults(code, faults):
    found = check_cuda["check_accesses"]({"update<true>": code})
    assert sum(fault.startswith("update<true>") for fault in found) == faults


def test_a_hopper_kernel_without_wgmma_is_a_fault():
    found = check_cuda["check_tensor_core_kernels"](
        {"attention::hopper_attention<>": "HMMA UTMALDG USETMAXREG STG.E.128"}
    )
    assert [fault for fault in found if fault.startswith("attention")] == ["attention::hopper_attention<> has no HGMMA"]


@pytest.mark.long
def test_the_simulator_passes_its_conformance_tests():
    assert "all passed" in subprocess.check_output([ROOT / "tests/cudasim/conformance/run.sh", "sim"], text=True)
