"""`make cuda-check` notices each kind of fault in registers, occupancy and cuBLASLt's kernels."""

import check_cuda
import cublas_kernels
import pytest
import sass

WGMMA = "HGMMA.64x64x16.F32 R24, R8, gdesc[UR8].tnspB, R24, gsb0"  # accumulates in R24 to R55, from R8 to R11
OTHER = "HGMMA.64x64x16.F32 R56, gdesc[UR8], RZ, !UPT, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x{}".format


def listing(*instructions):
    return "\n".join(f"/*{16 * i:04x}*/ {text} ;" for i, text in enumerate([*instructions, "EXIT"]))


@pytest.mark.parametrize(
    ("instructions", "fault"),
    [
        ([WGMMA, "FADD R0, R8, R56", WAIT(0), "FADD R8, R55, R1"], None),
        ([WGMMA, "FADD R0, R55, R1", WAIT(0)], "touches R55"),
        ([WGMMA, "STS.128 [R0], R22", WAIT(0)], "touches R24"),
        ([WGMMA, "LDS.64 R7, [R0]", WAIT(0)], "writes R8"),
        ([WGMMA, OTHER, WAIT(1), "FADD R0, R24, R1", WAIT(0)], None),
        ([WGMMA, OTHER, WAIT(1), "FADD R0, R56, R1", WAIT(0)], "touches R56"),
        ([WGMMA, "@P0 BRA 0x30", WAIT(0), "FADD R0, R24, R1"], "touches R24"),
        (["FADD R0, R24, R1", WGMMA, "@P0 BRA 0x0", WAIT(0)], "touches R24"),
        (["@P0 BRA 0x30", "USETMAXREG.DEALLOC.CTAPOOL 0x18", "EXIT", "MOV R100, R1"], None),
        (["USETMAXREG.DEALLOC.CTAPOOL 0x18", "IMAD.WIDE R23, R1, R2, RZ"], "uses R24 with a budget of 24"),
        (["MOV R168, R1", "USETMAXREG.TRY_ALLOC.CTAPOOL UP0, 0xf0", "MOV R239, R1"], "uses R168"),
    ],
)
def test_register_budgets_and_wgmma_waits_are_checked_on_every_path(instructions, fault):
    found = sass.check_paths(listing(*instructions), 168)
    assert [fault in each for each in found] == ([True] if fault else [])


@pytest.mark.parametrize(("kept", "faults"), [("0x18", 0), ("0x20", 1)])
def test_consumers_take_no_more_registers_than_the_producer_gives(kept, faults):
    code = listing(f"USETMAXREG.DEALLOC.CTAPOOL {kept}", "USETMAXREG.TRY_ALLOC.CTAPOOL UP0, 0xf0")
    assert len(sass.check_budgets(code, 168, 384)) == faults


@pytest.mark.parametrize(("registers", "shared", "faults"), [(64, 0, 0), (65, 0, 1), (32, 115 << 10, 1)])
def test_lower_occupancy_than_the_launch_assumes_is_a_fault(registers, shared, faults):
    found = check_cuda.check_occupancy({"loss_forward<float, 8>": check_cuda.Usage(registers, 0, shared)})
    assert sum(" fits 1 blocks" in fault for fault in found) == faults


def test_an_epilogue_without_a_hopper_kernel_is_a_fault(tmp_path):
    name = "sm90_xmma_gemm_{0}{1}_{0}f32_f32_{2}_n_tilesize64x64x64_warpgroupsize1x1x1{3}_execute_kernel\0".format
    kinds = [(kind, result) for kind in ("bf16", "f16") for result in (kind, "f32")]
    names = [name(*kind, layout, "") for kind in kinds for layout in ("nn", "nt", "tn")]
    (tmp_path / "library").write_text("".join([*names, name("f16", "f32", "nt", "_bgradb")]))
    kernels = cublas_kernels.kernels_in(tmp_path / "library")
    assert not list(cublas_kernels.judge("CUBLASLT_EPILOGUE_BIAS", kernels))
    assert list(cublas_kernels.judge("CUBLASLT_EPILOGUE_BGRADB", kernels)) == [
        "cuBLASLt has no Hopper kernel for bf16 into f32, nt, epilogue BGRADB"
    ]
    assert "does not know" in next(cublas_kernels.judge("CUBLASLT_EPILOGUE_GELU", kernels))
