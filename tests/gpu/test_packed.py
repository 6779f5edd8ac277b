"""Quantised weights in the cluster kernel. `tests/interpreter/test_packed.py` has the interface."""

from dataclasses import replace

import pytest
import torch

import triton_gemm as tg
from tests.packed import (
    SCHEME_IDS,
    SCHEMES,
    assert_equal,
    known,
    one_of_each_binary,
    one_of_each_design,
)
from tests.support import DEVICE, SAMPLES, among_nans, assert_only_wrote, integers, nans, normal
from triton_gemm import api, kernels, runtime
from triton_gemm.core import reference
from triton_gemm.core.call import PACKED, Call
from triton_gemm.dispatch import planning
from triton_gemm.kernels.hopper.cluster.geometry import Arrangement
from triton_gemm.ops import routing

BF16 = torch.bfloat16


def in_the_cluster_kernel(op, *args, **kwargs):
    return one_of_each_design(op, *args, kernel="cluster", **kwargs) or pytest.skip("needs Hopper")


def into(out, x, weight, config=None):
    return Call((x, weight.codes), out, op=PACKED, packed=weight.header.packed, config=config)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("scheme", SCHEMES, ids=SCHEME_IDS)
def test_every_binary_unpacks_every_code_and_obeys_the_error_rule(scheme, dtype):
    weight, dense = known(200, 648, *scheme, dtype=dtype, exact=False)
    identity, x = torch.eye(648, dtype=dtype, device=DEVICE), normal(40, 648, dtype=dtype)
    for config in one_of_each_binary(tg.linear, x, weight):
        assert_equal(tg.linear(identity, weight, config=config).T, dense, config)
        result = tg.linear(x, weight, config=config)
        assert reference.judge(Call((x, dense.T)), [result])[0].right, config


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_every_width_of_every_binary(format):
    """With one SM to fill, a tile is as wide as M, and one program takes several."""
    x, (weight, dense) = among_nans(integers(256, 648, dtype=BF16)), known(840, 648, format)
    whole, widths = api._examine(tg.linear, (x, weight), {}), 0
    device = replace(whole.device, sm_count=1)
    for config in in_the_cluster_kernel(tg.linear, x, weight):
        t = Arrangement.of(whole.problem, config)
        for width in (
            range(t.narrowest, t.widest + 1, 8) if config.unordered == config.binary else ()
        ):
            call = into(among_nans(nans(width - 3, 840, dtype=BF16)), x[: width - 3], weight)
            (launch,) = kernels.launches(planning.examine(call).problem, device, config)
            assert launch.arguments["schedule"].width == width
            runtime.prepare([launch], device, x.device, ("a", "b"))(call.tensors, call.out)
            assert_equal(call.out, x[: width - 3].double() @ dense.double().T, (config, width))
            assert_only_wrote(call.out)
            widths += 1
    assert widths > 40


@pytest.mark.parametrize(
    "sizes", [(1, 8, 8), (3, 136, 1096), (37, 65, 1096), (301, 392, 1096), (2501, 4360, 392)]
)
def test_every_design_writes_its_result_and_no_more(sizes):
    m, n, k = sizes
    x, (weight, dense) = among_nans(integers(m, k, dtype=BF16)), known(n, k, "int4", 128)
    out, expected = among_nans(nans(m, n, dtype=BF16)), x.double() @ dense.double().T
    for config in in_the_cluster_kernel(tg.linear, x, weight):
        assert_equal(
            routing.multiply(into(out.fill_(torch.nan), x, weight, config)), expected, config
        )
        assert_only_wrote(out)


@pytest.mark.parametrize("sizes", [(5, 264, 1096), (301, 392, 1096), (2501, 2120, 200)])
def test_an_epilogue_and_its_saved_values_in_every_design(sizes):
    m, n, k = sizes
    x, (weight, dense) = integers(m, k, dtype=BF16), known(n, k, "int4", 128)
    bias, residual = 9 * integers(n, dtype=BF16).requires_grad_(), integers(m, n, dtype=BF16)
    options, before = {"activation": "relu", "residual": residual}, x.double() @ dense.double().T
    for config in in_the_cluster_kernel(tg.linear, x, weight, bias, **options):
        result = tg.linear(x, weight, bias, config=config, **options)
        assert_equal(result, (before + bias).relu() + residual, config)
        assert_equal(result.grad_fn.saved_tensors[-1][0], before + bias, config)


@pytest.mark.parametrize("sizes", [(1, 40, 1096), (37, 264, 1096), (1301, 2121, 200)])
def test_a_gate_in_every_design(sizes):
    m, n, k = sizes
    x, biases = integers(m, k, dtype=BF16), 9 * integers(2, n, dtype=BF16)
    (gate, up), dense = zip(*(known(n, k, "int4", 128, seed=i) for i in range(2)), strict=True)
    first, second = (x.double() @ dense[i].double().T + biases[i] for i in range(2))
    for config in in_the_cluster_kernel(tg.gated_linear, x, gate, up, *biases, activation="relu"):
        result = tg.gated_linear(x, gate, up, *biases, activation="relu", config=config)
        assert_equal(result, (first.relu() * second).float(), config)


@pytest.mark.parametrize("activations", [None, "fp8"])
def test_a_graph_sees_a_weight_that_the_kernel_before_wrote(activations):
    """The weight is prefetched while that kernel is still running."""
    x, dense = normal(4, 2048, dtype=BF16), normal(2, 2048, 2048, dtype=BF16)
    first, second = (tg.quantize(y, activations or "int4", activations=activations) for y in dense)
    weight, graph = first.clone(), torch.cuda.CUDAGraph()
    expected = [tg.linear(x, each) for each in (first, second)]
    with torch.cuda.graph(graph):
        results = [tg.linear(x, weight.copy_(each)) for each in (first, second)]
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("activations", [None, "fp8"])
def test_inductor_with_cuda_graphs(activations):
    layers = torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256)
    model = torch.nn.Sequential(*layers).to("cuda", BF16)
    tg.quantize_(model, activations or "int4", activations=activations)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for seed in range(4):
            x = normal(3, 256, dtype=BF16, seed=seed)
            assert torch.equal(compiled(x), model(x))


def test_generating_with_a_static_cache_which_compiles_into_graphs():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=1, **sizes)
    model = tg.quantize_(transformers.LlamaForCausalLM(config).to("cuda", torch.float16), "int4")
    prompt = torch.arange(3, 11, device="cuda")[None]
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "cache_implementation": "static"}
    made = model.generate(prompt, output_logits=True, return_dict_in_generate=True, **options)
    expected = model(made.sequences).logits[0, 7:-1].float()
    assert (torch.cat(made.logits) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("name", ["awq", "gptq-v2-ordered", "ct-int4-asymmetric", "ct-fp8-weights"])
def test_a_checkpoint_loads_onto_the_gpu(name):
    safetensors = pytest.importorskip("safetensors.torch")
    folder, model = SAMPLES / "quantized-checkpoints", torch.nn.Module()
    expected = safetensors.load_file(folder / f"expected/{name}.safetensors", "cuda")
    for layer, x in expected.items():
        model.add_module(layer, torch.nn.Linear(*x.T.shape, False, "meta", x.dtype))
    tg.load_quantized(model, folder / name, device="cuda")
    for layer, x in expected.items():
        identity = torch.eye(x.shape[1], dtype=x.dtype, device="cuda")
        assert_equal(model.get_submodule(layer)(identity).T, x)


def test_tuning_saves_a_record_for_the_format():
    x, (weight, dense) = integers(16, 1024, dtype=BF16), known(1024, 1024, "int4", 128)
    config = tg.tune(tg.linear, x, weight)
    explained = tg.explain(tg.linear, x, weight)
    assert (explained.config, explained.source) == (config, "store")
    assert tg.explain(tg.linear, x, dense).source != "store"
    assert_equal(tg.linear(x, weight), x.double() @ dense.double().T)
