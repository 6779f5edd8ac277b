"""PyTorch's TunableOp files as shapes files."""

import pytest
import torch

from triton_gemm.workloads.case import Case
from triton_gemm.workloads.shapes import read_shapes

ROW = "GemmTunableOp_Half_TN,tn_1536_24_640_ld_640_640_1536,Default,0.01"
CASE = Case.parse_shape("24x1536x640", dtype="fp16", layout="nt")


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8"):
        (path := tmp_path / "tunableop_results0.csv").write_bytes(text.encode(encoding))
        return read_shapes(path, dtype="bf16", layout="nn")

    return from_text


@pytest.mark.parametrize(
    ("row", "shape", "fields"),
    [
        (ROW, "24x1536x640", {"dtype": "fp16"}),
        ("GemmTunableOp_float_NT,nt_25_40_64,G", "40x25x64", {"dtype": "fp32", "layout": "tn"}),
        ("GemmTunableOp_tf32_NN,nn_8_4_6_ld_8_6_8", "4x8x6", {"dtype": "tf32", "layout": "nn"}),
        ("GemmTunableOp_c10::complex<float>_TN,cn_8_4_6", "4x8x6", {"dtype": "complex64"}),
        ("GemmAndBiasTunableOp_BFloat16_TN,tn_8_1_6_ld_6_99_8", "1x8x6", {}),
        (
            "GemmStridedBatchedTunableOp_double_NN,nn_8_4_6_B_3_ld_16_6_8",
            "4x8x6",
            {"dtype": "fp64", "layout": "nn", "batch": "3", "strides": "b=96x16x1"},
        ),
        (
            "ScaledGemmTunableOp_Float8_e5m2_Float8_e4m3fn_Half_TN,"
            "tn_32_16_64_ld_64_64_32_rw_1_bias_Half",
            "16x32x64",
            {"dtype": "e5m2*e4m3", "op": "scaled+row+bias", "out_dtype": "fp16"},
        ),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,"
            "tn_32_16_64_ld_64_64_32_rw_0_bias_None",
            "16x32x64",
            {"dtype": "e4m3", "op": "scaled+tensor"},
        ),
    ],
)  # fmt: skip
def test_each_operator(read, row, shape, fields):
    (case,) = read(row)
    assert case == Case.parse_shape(shape, **fields)
    assert case.unsupported is None


@pytest.mark.parametrize("letters", ["nn", "nt", "tn", "tt"])
def test_the_operands_are_those_that_torch_makes_of_the_row(read, letters, monkeypatch):
    seen, row = [], f"GemmTunableOp_Half_{letters.upper()},{letters}_24_16_40_ld_56_48_64"
    monkeypatch.setattr(torch, "randn", lambda *sizes, device, **_: torch.empty(*sizes))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.backends.cuda, "matmul", type("Settings", (), {})())
    monkeypatch.setattr(torch, "mm", lambda *operands: seen.extend(operands))
    torch.cuda.tunable._process_single_offline_gemm(row, 0)
    a, b, out = read(row)[0].specs()
    assert [(x.shape, x.stride()) for x in seen] == [(x.shape, x.strides) for x in (a, b)]
    assert out.strides == (64, 1)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"Validator,PT_VERSION,2.11.0\nValidator,CUBLAS,13.1\n{ROW}\n", "utf-8"),
        (f"# two ranks\nValidator,A,1\n{ROW}\n\nValidator,A,1\n{ROW}", "utf-8"),
        (f"Validator;A;1;\r\n{ROW.replace(',', ';').replace('.', ',')}\r\n", "utf-8-sig"),
        ('"' + ROW.replace(",", '"\t"') + '"', "utf-16"),
    ],
    ids=["as written", "joined", "semicolons", "quotes and tabs"],
)
def test_files_as_people_save_them(read, text, encoding):
    assert read(text, encoding) == [CASE]


def test_a_bias_is_a_variant_of_the_same_product(read):
    (case,) = read(f"{ROW}\n{ROW.replace('Gemm', 'GemmAndBias')}")
    assert sorted(case.variants.split()) == ["bias", "plain"]


def test_other_dtypes_are_named_and_left_out(read):
    other = ROW.replace("Half", "c10::complex<double>")
    with pytest.warns(UserWarning, match=r"left out: c10::complex<double> \(2\)"):
        assert read(f"{other}\n{ROW}\n{other}") == [CASE]
    with pytest.raises(ValueError, match="no products that we take, only c10::complex<double>"):
        read(other)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("GemmTunableOp_Half_TN,tn_1536_24", "'tn_1536_24' is no TunableOp's sizes"),
        ("GemmTunableOp_Half_TN", "'' is no TunableOp's sizes"),
        ("24,1536,640", "'24' is no TunableOp"),
        ("ScaledGemmTunableOp_Half_TN,tn_8_8_8", "wrong number of dtypes"),
        ("GemmTunableOp_Half_TN,tn_8_0_8", "m is '0'"),
        ("GemmTunableOp_Half_TN,tn_8_8_64_ld_32_64_8", "dimension 32 is under its side of 64"),
    ],
)
def test_a_bad_row_is_named(read, line, cause):
    with pytest.raises(ValueError, match=f"line 2: .*{cause}"):
        read(f"{ROW}\n{line}")


def test_the_command_reads_one(cli, tmp_path):
    (path := tmp_path / "tunableop_untuned0.csv").write_text(ROW.rsplit(",", 2)[0])
    assert "24x1536x640 fp16 nt" in cli("tune", "--shapes", path, "--dry-run")
