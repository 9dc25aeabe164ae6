"""Count what a step of the Poisson study's sweep does on an H100: `python -m experiments.bench.gpu_counts`.

It needs `jax[cuda13]` and no GPU. It counts kernels and bytes, and times nothing.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import drmle_jax as dr

DATASETS, RADII, CELLS, COLUMNS, TILES = 300, 20, 100, 11, 2
_H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "core_count": 132,
    "fpus_per_core": 128,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_978_434_048,
    "cuda_compute_capability": "{ major: 9 }",
}
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z\-]+)\((.*?)\)(,.*)?$", re.MULTILINE)


def compile_sweep() -> Any:
    card = " ".join(f"{name}: {value}" for name, value in _H100.items())
    config = f'gpu_device_info {{ {card} }} platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 12 }}'
    config += ' runtime_version { major: 13 } device_description_str: "NVIDIA H100 80GB HBM3"'
    device = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1").devices[0]

    def sweep(x: Any, p: Any, mean: Any, shift: Any, rho: Any) -> dr.Fit:
        nominal, lanes = dr.Nominal(x, p, mean), DATASETS * RADII**2 // TILES
        return dr.sweep(dr.families.poisson(), nominal, shift=shift, rho=rho, chunk_size=lanes)

    each = (DATASETS, 1, 1, CELLS)
    shapes = (*each, COLUMNS), each, each, (RADII,), (RADII, 1, 1)
    arguments = [
        jax.ShapeDtypeStruct(s, np.float64, sharding=jax.sharding.SingleDeviceSharding(device)) for s in shapes
    ]
    with mock.patch("jax.default_backend", lambda: "gpu"):
        lowered: Any = jax.jit(sweep).lower(*arguments)
    return lowered.compile({"xla_gpu_autotune_level": 0})


def kernels(computations: dict[str, str], name: str) -> Iterator[tuple[str, int]]:
    """Each launch in one run of a computation, and its operands' and results' bytes. An open loop runs once."""
    instructions = _INSTRUCTION.findall(computations[name])
    types = {own: kind for own, kind, *_ in instructions}
    for own, kind, operation, operands, rest in instructions:
        if operation in ("fusion", "custom-call", "copy", "copy-start"):
            yield own, _bytes(kind) + sum(_bytes(types[each]) for each in set(re.findall(r"%([\w.\-]+)", operands)))
        elif operation in ("while", "conditional", "call"):
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
            inner = [list(kernels(computations, each)) for each in re.findall(r"%([\w.\-]+)", rest)]
            yield from ([*itertools.chain(*inner)] if operation == "while" else max(inner, key=len)) * int(
                trips[1] if trips else 1
            )


def _bytes(kind: str) -> int:
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", kind)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    compiled = compile_sweep()
    text = compiled.as_text()
    computations = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    print(f"{compiled.memory_analysis().temp_size_in_bytes / 1e9:.1f} GB of scratch memory")
    print(f"{text.count(' conditional(')} branches, and these loops, whose predicate the host reads:")
    for line in text.splitlines():
        if " while(" in line and "known_trip_count" not in line:
            launches = list(kernels(computations, line.split("body=%")[1].split(",")[0]))
            where = line.split('op_name="')[1].split('"')[0]
            print(f"{len(launches):4} kernels, {sum(size for _, size in launches) / 1e9:5.1f} GB a round: {where}")


if __name__ == "__main__":
    main()
