"""The benchmarks' own tools."""

import json
import time

from experiments.bench.chart import draw_chart
from experiments.bench.gpu_counts import kernels
from experiments.bench.timing import timed


def test_the_first_call_is_timed_apart_from_the_warm_ones(monkeypatch):
    durations = [10, 1, 2, 6]
    finished = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(finished))

    def call():
        finished.append(durations[len(finished)])
        return "result"

    timing = timed(call, repeats=3)
    assert (timing.result, timing.seconds, timing.compile_seconds) == ("result", 2, 8)


def test_the_chart_is_drawn_only_once_there_is_a_race(tmp_path):
    table = [{"work": "no peer"}]
    (tmp_path / "bench_grid.json").write_text(json.dumps({"table": table}))
    draw_chart(tmp_path)
    assert not (tmp_path / "speed.png").exists()

    table.append({"work": "a grid", "peer": "Clarabel", "peer / ours": 30})
    (tmp_path / "bench_grid.json").write_text(json.dumps({"table": table}))
    draw_chart(tmp_path)
    assert (tmp_path / "speed.png").exists()


def test_a_loop_of_known_length_counts_its_kernels_in_every_round():
    computations = {
        "main": "  %a = f64[10] parameter(0)\n"
        '  ROOT %loop = f64[10] while(%a), body=%step, backend_config={"known_trip_count":{"n":"3"}}\n',
        "step": "  %b = f64[10] parameter(0)\n  ROOT %sign = pred[2,5] fusion(%b, %b), kind=kLoop\n",
    }
    # The kernel reads ten numbers of 8 bytes once, and writes ten booleans.
    assert list(kernels(computations, "main")) == [("sign", 90)] * 3
