"""Shapes files as people save them."""

import time

import pytest

from tests.support import SAMPLES
from triton_gemm.workloads.shapes import MAX_ROWS, VERSION_LINE, read_shapes

CLEAN = ["4096x32000x512 bf16 nt mm", "16x1024x4096 fp16 nt mm"]
V2 = f"{VERSION_LINE}\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shapes.csv"


@pytest.fixture
def read(cli, path):
    def run(content, *options, status=0):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("tune", "--shapes", path, "--dry-run", *options, status=status)

    return run


def test_version_1_still_opens(read):
    assert read((SAMPLES / "shapes-v1.csv").read_bytes()).splitlines() == [
        "4096x6144x4096 bf16 nt mm",
        "512x512x64 fp16 nn bmm batch=256",
        "16x1024x4096 bf16 nt mm",
    ]


def test_version_2_still_opens():
    both_ranks, logits, heads, exact = cases = read_shapes(SAMPLES / "shapes-v2.csv")
    assert [case.count for case in cases] == [4800, 100, 32, 1]
    assert str(both_ranks) == "4096x6144x4096 bf16 nt mm"
    assert str(logits) == "16x128256x4096 bf16->fp32 nt mm (a=4160x1+1)"
    a, _, out = logits.problem().operands
    assert (a.row_stride, a.alignment, out.dtype.itemsize) == (4160, 2, 4)
    assert (heads.problem().batch, heads.problem().b.batch_strides) == ((2, 32), (32768, 0))
    assert exact.problem().precision == "ieee"


def test_version_3_still_opens():
    layer, fused = read_shapes(SAMPLES / "shapes-v3.csv")
    assert (layer.count, layer.variants) == (4800, "addend+alpha bias plain")
    assert (str(fused), fused.variants) == (
        "512x3072x768 fp16 nt linear+bias+gelu", "bias+gelu+saved",
    )  # fmt: skip


def test_variants_are_read_from_version_3_on(read):
    rows = "m,n,k,variants\n8,8,8,bias+tall\n"
    assert read(rows) == "8x8x8 bf16 nt mm\n"
    assert "line 3: variants has 'tall'" in read(
        f"# triton-gemm shapes version 3\n{rows}", status=2
    )


TABS = "m\tn\tk\tdtype\r\n4,096\t32,000\t512\r\n16\t1,024\t4,096\tfp16\r\n"
SAVED = {
    "clean": "m,n,k,dtype\n4096,32000,512,bf16\n16,1024,4096,fp16",
    "order, case and extras": '\ufeffK, Layer, N, M, DType\r\n\r\n512, "up, 1", 32000, 4096, '
    "torch.BFloat16\r\n,,,\r\n4096,,1024,16,half\r\n",
    "semicolons": "sep=;\nm;n;k;dtype\n4096,0;32000,00;512;bfloat16\n;;;\n16;1024;4096;float16\n",
    "thousands and semicolons": TABS.replace("\t", ";"),
    "tabs": TABS,
    "unicode text": TABS.encode("utf-16"),
    "big-endian": f"\ufeff{TABS}".encode("utf-16-be"),
    "spaces": "   m      n     k dtype\n4096  32000   512 bf16\n  16\t1024  4096 fp16\n",
    "old line ends": "m,n,k,dtype\r4096,32000,512\r16,1024,4096,fp16\r",
    "titles": 'Shapes as m n k\n"Llama, 8B",,\nm,n,k,dtype\n4096,32000,512\n16,1024,4096,fp16',
    "comments": '# mine\nm,n,k,dtype\n"# up, down",,,\n4096,32000,512 # head, tied\n'
    "16,1024,4096,fp16,# 2",
    "numbers": 'm,n,k,dtype\n4096.0,"32,000",5.12E+02\n16.,1\u00a0024,"4,096.00",fp16\n',
    "code page": "m;n;k;dtype;Größe\n4096;32000;512;;ä\n16;1024;4096;fp16\n".encode("cp1252"),
    "note of two lines": 'note,m,n,k,dtype\n"up\n\n#2",4096,32000,512\n,16,1024,4096,fp16\n',
    "stray quotes": 'm,n,k,dtype,note\n4096,32000,512,,"up\n16,1024,4096,fp16,down"\n',
    "joined files": "m,n,k\n4096,32000,512\n\ufeffdtype;k;n;m\nfp16;4096;1024;16\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_each_form_reads_as_the_clean_file(read, cli, form):
    assert read(SAVED[form]).splitlines() == CLEAN
    assert all("these columns are ignored" in line for line in cli.stderr.splitlines())


@pytest.mark.parametrize(
    ("content", "meaning"),
    [
        ("B,M,N,K\n6,48,640,2304", "48x640x2304 bf16 nt bmm batch=6"),
        ("m,n,k,Batch Size\n1,2,3,8", "1x2x3 bf16 nt bmm batch=8"),
        ('m,n,k,batchCount\n1,2,3,"1,200"', "1x2x3 bf16 nt bmm batch=1200"),
        (
            "M,N,K,dtype,outdtype\n24,384,1536,torch.bfloat16,torch.float32",
            "24x384x1536 bf16->fp32 nt mm",
        ),
        ("m,n,k,out_dtype\n1,2,3,fp32", "1x2x3 bf16->fp32 nt mm"),
        (
            "m,n,k,a_type,b_type,c_type,d_type\n1,2,3,f16_r,f16_r,f32_r,f32_r",
            "1x2x3 fp16->fp32 nt mm",
        ),
        ("m,n,k,op,dtype_a,dtype_b\n1,2,3,scaled,e4m3,e5m2", "1x2x3 e4m3*e5m2 nt scaled"),
        ("m,n,k,op,input_dtype,weight_dtype\n1,2,3,scaled,e4m3,e5m2", "1x2x3 e4m3*e5m2 nt scaled"),
        ("m,n,k,d_type\n1,2,3,fp16", "1x2x3 fp16 nt mm"),
        ("m,n,k,precision,batchCnt\n1,2,3,D,4", "1x2x3 fp64 nt bmm batch=4"),
        ("m,n,k,itype,otype\n1,2,3,CUDA_R_16F,CUDA_R_32F", "1x2x3 fp16->fp32 nt mm"),
        ("m,n,k,dtype,computeType\n1,2,3,fp32,CUBLAS_COMPUTE_32F_FAST_TF32", "1x2x3 tf32 nt mm"),
        ("m,n,k,Data Type\n1,2,3,half", "1x2x3 fp16 nt mm"),
        ("m,n,k,precision\n1,2,3,FP64", "1x2x3 fp64 nt mm"),
        ("m,n,k,dtype,precision\n1,2,3,float32,tf32", "1x2x3 tf32 nt mm"),
        ("m,n,k,strides\n1,2,3,a=8x1", "1x2x3 bf16 nt mm (a=8x1)"),
    ],
)
def test_a_column_that_changes_the_product_is_read_under_its_usual_names(
    read, cli, content, meaning
):
    assert read(content) == f"{meaning}\n"
    assert not cli.stderr


def test_the_ignored_columns_are_named_in_one_line(read, cli):
    content = "m,n,k,Layer,type,batch,batch_size,layout,transA,\n1,2,3,up,fwd,1,8,tn,T,\n"
    assert read(content + "m,n,k,ms\n1,2,3,0.5\n") == "1x2x3 bf16 tn mm\n1x2x3 bf16 nt mm\n"
    (line,) = cli.stderr.splitlines()
    assert line.endswith("these columns are ignored: layer, batch_size, transa, type, ms")


def test_options_fill_the_cells_that_a_file_leaves_out(read):
    assert read("m,n,k,layout\n1,2,3,\n", "--dtype=fp32", "--layout=tt") == "1x2x3 fp32 tt mm\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n\n1,2\n", "line 1: the header 'm,n' lacks k"),
        ("Title\nm;n;depth\n1;2;3\n", "line 2: the header 'm;n;depth' lacks k"),
        ("m,n;k\n1,2;3\n", "line 1: the header 'm,n;k' needs one kind of delimiter"),
        ("1,2,3\nm,n,k\n4,5,6\n", "line 1: a row of numbers comes before any header"),
        ("m,n,k,m\n1,2,3,4\n", "line 1: the header has column m twice"),
        ("m,n,k\n1,2,3\n1,2\n", "line 3: k is ''"),
        ("m,n,k\n#REF!,2,3\n1,2,3\n", "line 2: m is '#REF!'"),
        ("m,n,k,batch\n1,2,3,#N/A\n", "line 2: batch is '#N/A'"),
        ("m,n,k\n4,096,2,3\n", "line 2: the row has 4 cells"),
        ("m n k note\n4 096 2 3 up\n", "line 2: the row has 5 cells"),
        ("m,n,k\n4.096,2,3\n", "line 2: m is '4.096', where '.' may mark thousands or decimals"),
        ("m;n;k\n4,000;2;3\n", "line 2: m is '4,000', where ',' may mark"),
        ("m;n;k;ms\n1;2;3;0,5\n4,096;2;3\n", "line 3: m is '4,096', where ',' may mark"),
        ('m,n,k\n"4096,000","512,000",3\n', "line 2: n is '512,000', where ',' may mark"),
        ("m,n,k\n4.1E+03,2,3\n", "line 2: m is '4.1E+03', which may be rounded"),
        ("m,n,k\n4096.5,2,3\n", "line 2: m is '4096.5', but must be a whole number"),
        ("m,n,k,dtype\n1,2,3,fp4\n", "line 2: dtype is 'fp4'"),
        ('m,n,k,note\n1,2,3,"up\n1,2,x\n1,2,3\n', "line 3: k is 'x'"),
        ("# triton-gemm shapes version 4;;\nm;n;k\n", "line 1: the format is version 4"),
        (V2 + "m,n,k,count\n1,2,3,many\n", "line 3: count is 'many'"),
        (V2 + "m,n,k,Out Dtype\n1,2,3,fp64\n", "line 3: out_dtype is 'fp64'"),
        (V2 + "m,n,k,strides\n1,2,3,c=3x1\n", "line 3: strides is 'c=3x1'"),
        (V2 + "m,n,k,batch,strides\n1,2,3,4,a=3x1\n", "a needs 3 strides"),
        (V2 + "m,n,k,batch,strides\n1,2,3,4,batch=2x3\n", "the batch column says 4"),
        ("m,n,k,a_t,b_t\n960,40,1216,true,false", "line 1: column a_t transposes an operand"),
        ("transA,transB,m,n,k\nT,N,1,2,3", "line 1: column transa transposes an operand"),
        ("m,n,k,Transpose B\n1,2,3,1", "line 1: column transpose_b transposes an operand"),
        ("m,n,k,adj_y\n1,2,3,1", "line 1: column adj_y transposes an operand"),
        ("m,n,k,layout,transA\n1,2,3,,T", "line 2: column transa transposes an operand"),
        ("m,n,k,batch_size,seq_len\n8,2,3,2,4", "column batch_size may be a model's batch"),
        ("m,n,k,weight_dtype\n1,2,3,int8", "line 2: column weight_dtype gives b's type alone"),
        ("m,n,k,num_groups\n1,2,3,8", "line 1: column num_groups may count matrices or groups"),
        ("m,n,k,A,B\n1,2,3,f16:row,f16:column", "line 1: columns a and b may describe"),
        ("b,m,n,k,batch_count\n1,1,2,3,4", "columns b and batch_count may each be the batch"),
        ("m,n,k,dtype,b_type\n1,2,3,bf16,int8", "line 2: one tensor has two types: dtype is"),
        ("m,n,k,a_type,b_type\n1,2,3,int8,bf16", "line 2: dtype is 'int8*bf16'"),
        ("m,n,k,type\n1,2,3,fp4", "line 2: dtype is 'fp4'"),
        ("m,n,k\n", "has no shapes"),
        (b"PK\x03\x04\x14\x00\xff", "is not text"),
        pytest.param("x" * 2**24, "line 1: it is too long", id="endless"),
    ],
)
def test_a_bad_file_gets_the_line_and_the_cause(read, content, message):
    assert message in read(content, status=2)


@pytest.mark.parametrize(
    ("content", "meaning", "doubt"),
    [
        ("m,n,k,count\n1,2,3,lots\n", "1x2x3", "line 2: a count that is not"),
        ("m,n,k,act_type\n1,2,3,relu\n", "1x2x3", "these columns are ignored: act_type"),
        ("m,n,k,strides\n1,2,3,?\n", "1x2x3", "these columns are ignored: strides"),
        ("m,n,k,note\n4,096,2,3\n", "4x96x2", "line 2: each comma is read as a cell's end"),
        ("m,n,k,note\n14,336,2,3,\n", "14x336x2", "line 2: each comma is read as a cell's end"),
        ("name,m,n,k\nTotal,1,2,3\n", "1x2x3", "line 2: the row 'Total' is read as a shape"),
    ],
)
def test_a_doubtful_version_1_file_keeps_its_meaning_and_warns(read, cli, content, meaning, doubt):
    assert read(content) == f"{meaning} bf16 nt mm\n"
    assert doubt in cli.stderr


def test_counts_need_no_version_line(path):
    path.write_text('m,n,k,count,rank\n1,2,3,"1,200",0\n1,2,3,,1\n')
    assert [case.count for case in read_shapes(path)] == [1200, None]


def test_the_row_limit_is_met_before_any_row_is_parsed(read):
    start = time.process_time()
    assert "at most 100,000 rows" in read("m,n,k\n" + "1,2,x\n" * 30 * MAX_ROWS, status=2)
    assert time.process_time() - start < 2
    assert "line 3: k is 'x'" in read("Title\nm,n,k\n" + "1,2,x\n,,\n" * MAX_ROWS, status=2)
