"""Count what a step of the Poisson study's sweep does on an H100: `python -m experiments.bench.gpu_counts`.

It needs `jax[cuda13]` and no GPU. It compiles the sweep for a description of the card, and reads the kernels and their
bytes from the text of the compiled program, which is in XLA's language HLO. It times nothing.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax import Array
from jax.experimental import topologies

import drmle_jax as dr

# Derived: the Poisson study has 300 data sets of 100 cells by 11 columns, and a grid of 20 by 20 radii.
DATA_SETS = 300
CELLS = 100
COLUMNS = 11
GRID_LENGTH = 20
# Arbitrary: the sweep is solved in this many tiles.
TILES = 2

# Derived: the properties of the card, under XLA's names for them.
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

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(?P<name>\S+) [^\n]*\{\n(?P<body>.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(
    r"^\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<operation>[a-z\-]+)\((?P<operands>.*?)\)(?P<attributes>,.*)?$",
    re.MULTILINE,
)
_REFERENCE = re.compile(r"%([\w.\-]+)")
_TRIP_COUNT = re.compile(r'known_trip_count":\{"n":"(?P<trips>\d+)')
_ARRAY_TYPE = re.compile(r"[a-z]+(?P<bits>\d*)\[(?P<shape>[\d,]*)\]")
_LAUNCHES = ("fusion", "custom-call", "copy", "copy-start")
_CONTROL_FLOW = ("while", "conditional", "call")


class Launch(NamedTuple):
    """One run of a kernel, and the total size of its operands and results."""

    name: str
    bytes: int


def main() -> None:
    """Print the program's scratch memory, and the kernels in one round of each loop of unknown length."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    compiled = compile_sweep()
    text = compiled.as_text()
    memory = compiled.memory_analysis()
    assert text is not None and memory is not None
    computations = {match["name"]: match["body"] for match in _COMPUTATION.finditer(text)}

    print(f"{memory.temp_size_in_bytes / 1e9:.1f} GB of scratch memory")
    print(f"{text.count(' conditional(')} branches, and these loops, whose predicate the host reads:")
    for line in text.splitlines():
        if " while(" in line and "known_trip_count" not in line:
            launches = list(kernels(computations, _between(line, "body=%", ",")))
            gigabytes = sum(launch.bytes for launch in launches) / 1e9
            source = _between(line, 'op_name="', '"')
            print(f"{len(launches):4} kernels, {gigabytes:5.1f} GB a round: {source}")


def compile_sweep() -> jax.stages.Compiled:
    """Compile the sweep for an H100 that need not be present."""
    on_h100 = _on_described_h100()

    def placeholder(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, np.float64, sharding=on_h100)

    def sweep(x: Array, p: Array, mean: Array, shift: Array, rho: Array) -> dr.Fit:
        lanes_per_tile = DATA_SETS * GRID_LENGTH**2 // TILES
        nominal = dr.Nominal(x=x, p=p, mean=mean)
        return dr.sweep(dr.families.poisson(), nominal, shift=shift, rho=rho, chunk_size=lanes_per_tile)

    x = placeholder(DATA_SETS, 1, 1, CELLS, COLUMNS)
    per_cell = placeholder(DATA_SETS, 1, 1, CELLS)
    shift = placeholder(GRID_LENGTH)
    rho = placeholder(GRID_LENGTH, 1, 1)
    # The library asks for the default backend when it chooses between its variants for a CPU and an accelerator.
    with mock.patch("jax.default_backend", lambda: "gpu"):
        lowered = jax.jit(sweep).lower(x, per_cell, per_cell, shift, rho)
    # XLA takes a number for this option, although JAX's annotation allows only text and booleans.
    return lowered.compile({"xla_gpu_autotune_level": 0})  # pyright: ignore[reportArgumentType]


def _on_described_h100() -> jax.sharding.Sharding:
    properties = " ".join(f"{name}: {value}" for name, value in _H100.items())
    config = (
        f'gpu_device_info {{ {properties} }} platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 12 }} '
        'runtime_version { major: 13 } device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def kernels(computations: dict[str, str], name: str) -> Iterator[Launch]:
    """Yield each launch in one run of the named computation. `computations` holds the text of each by name."""
    instructions = list(_INSTRUCTION.finditer(computations[name]))
    types = {instruction["name"]: instruction["type"] for instruction in instructions}
    for instruction in instructions:
        if instruction["operation"] in _LAUNCHES:
            operands = set(_REFERENCE.findall(instruction["operands"]))
            size = _bytes(instruction["type"]) + sum(_bytes(types[operand]) for operand in operands)
            yield Launch(name=instruction["name"], bytes=size)
        elif instruction["operation"] in _CONTROL_FLOW:
            yield from _inner_kernels(computations, instruction["operation"], instruction["attributes"])


def _inner_kernels(computations: dict[str, str], operation: str, attributes: str) -> list[Launch]:
    """Return the launches of a call, of the longest branch, or of a loop. A loop of unknown length runs once."""
    parts = [list(kernels(computations, name)) for name in _REFERENCE.findall(attributes)]
    if operation != "while":
        return max(parts, key=len)
    one_round = [launch for part in parts for launch in part]
    known = _TRIP_COUNT.search(attributes)
    return one_round if known is None else one_round * int(known["trips"])


def _bytes(hlo_type: str) -> int:
    """Return the size of the arrays in a type such as `(f64[3,4], pred[3])`."""
    total = 0
    for array in _ARRAY_TYPE.finditer(hlo_type):
        # A boolean's type names no bits, and it takes one byte.
        item_size = int(array["bits"]) // 8 if array["bits"] else 1
        lengths = [int(length) for length in re.findall(r"\d+", array["shape"])]
        total += item_size * math.prod(lengths)
    return total


def _between(text: str, opening: str, closing: str) -> str:
    _, _, rest = text.partition(opening)
    inside, _, _ = rest.partition(closing)
    return inside


if __name__ == "__main__":
    main()
