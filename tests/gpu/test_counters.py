"""Split-K's counters: a call is right whatever ran before it, and whatever runs beside it."""

import gc

import pytest
import torch

import triton_gemm as tg
from tests.support import assert_exact, config_of, integers, launches_of, stream_k_of
from triton_gemm.runtime import counters

each_cutting_family = pytest.mark.parametrize("family", ["pointer split", "gluon stream"])


def cut_product(family):
    a, b = integers(16, 4096), integers(4096, 1024, seed=1)
    config = config_of(family, a, b)
    assert stream_k_of(launches_of(config, a, b)[-1]).splits > 1
    return a, b, lambda: tg.mm(a, b, config=config)


@each_cutting_family
def test_a_replay_after_two_graphs_of_one_pool_ran_at_once(family):
    """torch forbids that, and those two may be wrong. The next replay is legal."""
    a, b, multiply = cut_product(family)
    multiply()
    pool, graphs, results = torch.cuda.graph_pool_handle(), [], []
    for _ in range(2):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            results.append([multiply() for _ in range(10)])
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for _ in range(40):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**6)
                graph.replay()
        torch.cuda.synchronize()
        for result in results[0]:
            result.fill_(torch.nan)
        graphs[0].replay()
        assert_exact(torch.stack(results[0]), a.expand(10, -1, -1), b)


@each_cutting_family
def test_branches_of_one_graph(family):
    a, b, multiply = cut_product(family)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            results = [multiply() for _ in range(20)]
        results += [multiply() for _ in range(20)]
        torch.cuda.current_stream().wait_stream(side)
    for _ in range(10):
        graph.replay()
        assert_exact(torch.stack(results), a.expand(40, -1, -1), b)


def test_graphs_give_their_counters_back(monkeypatch):
    monkeypatch.setattr(counters, "_pools", {})
    monkeypatch.setattr(counters, "_SLAB_BYTES", 8 * counters.block_bytes(1))
    a, b, multiply = cut_product("gluon stream")
    stream, kept = torch.cuda.Stream(), []
    for turn in range(100):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            result = multiply()
            graph.capture_end()
        graph.replay()
        assert_exact(result, a, b)
        if turn < 3:
            kept.append(graph)
    del graph, result
    gc.collect()
    blocks = counters.pool(0)._blocks
    assert len(kept) <= len(set(blocks.values())) == len(blocks) <= 32


def test_a_green_context_keeps_products_to_its_own_sms():
    """A product of two launches, which elsewhere is enqueued as a graph."""
    a, b = integers(4095, 4095), integers(4095, 4095, seed=1)
    assert tg.explain(tg.mm, a, b).config.option("repack")
    x, y, multiply = cut_product("gluon stream")

    def milliseconds():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        tg.mm(a, b)
        start.record()
        result = tg.mm(a, b)
        end.record()
        assert_exact(result, a, b)
        assert_exact(multiply(), x, y)
        return start.elapsed_time(end)

    whole = min(milliseconds() for _ in range(10))
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)
    with torch.cuda.stream(green.Stream()):
        assert milliseconds() > 4 * whole
    green.set_context()
    try:
        assert milliseconds() > 4 * whole
    finally:
        green.pop_context()
