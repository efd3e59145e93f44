"""Keeps a training step's temporaries mapped between calls, which makes it up to 1.5 times as fast on a CPU.

XLA allocates a program's temporaries on every call, which costs a page fault for every 4 kB. It also stores a temporary
in a donated argument if that is large enough and not live. The workspace is a list of donated arrays that the step
never reads and overwrites last, so they can hold its temporaries. Their sizes affect only speed, never the result.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from yolo_jax.runtime.devices import get_replicated_sharding
from yolo_jax.runtime.huge_pages import has_huge_pages

MIN_WORKSPACE_BYTES = 1 << 27  # With fewer temporaries, a short run does not repay the second compilation.
MIN_BUFFER_BYTES = 1 << 21
# An HLO instruction with an array result, such as `%add.1 = f32[8,64]{1,0} add(`: name, bits, shape and opcode.
ARRAY_INSTRUCTION = re.compile(r"\s*%(\S+) = (?:pred|[a-z]+(\d+))\[([\d,]*)\]\S* ([\w-]+)\(")

type Workspace = list[Float[Array, " _"]]


@dataclasses.dataclass(eq=False)
class Buffer:
    """A temporary, with the indices of the instructions that write it and that read it last."""

    byte_count: int
    first_index: int
    last_index: int

    def overlaps(self, other: Buffer) -> bool:
        return self.first_index <= other.last_index and other.first_index <= self.last_index


def add_workspace(step: Any, mesh: Mesh) -> Callable[..., Any]:
    """Returns a function that equals `step`, and owns a workspace if `mesh` is one CPU device without huge pages.

    Args:
      step: a jitted `step(state, *arguments) -> (state, metrics)` that donates `state`.
      mesh: its devices.
    """
    if mesh.size > 1 or mesh.devices.item().platform != "cpu" or has_huge_pages():
        return step
    sharding = get_replicated_sharding(mesh)
    workspace: Workspace | None = None

    @jax.jit(in_shardings=sharding, out_shardings=sharding, donate_argnums=(0, 1), keep_unused=True)
    def step_with_workspace(workspace: Workspace, state: Any, *arguments: Any) -> tuple[Workspace, Any]:
        state, metrics = step(state, *arguments)
        # The fill value depends on the whole state, so it is written last. Equal arrays would be merged by XLA.
        float_leaves = [leaf for leaf in jax.tree.leaves(state) if jnp.issubdtype(leaf.dtype, jnp.floating)]
        fill_value = sum(leaf.ravel()[:1].sum(dtype=jnp.float32) for leaf in float_leaves)
        return [jnp.full_like(array, fill_value + index) for index, array in enumerate(workspace)], (state, metrics)

    def run_step(*arguments: Any) -> Any:
        nonlocal workspace
        if workspace is None:
            sizes = choose_workspace_sizes(list_temporaries(step.lower(*arguments).compile().as_text()))
            workspace = [jnp.empty(math.ceil(size / 4), jnp.float32, device=sharding) for size in sizes]
        if not workspace:
            return step(*arguments)
        workspace, result = step_with_workspace(workspace, *arguments)
        return result

    return run_step


def list_temporaries(hlo_text: str) -> list[Buffer]:
    """Returns the temporaries of a compiled program's entry computation, whose instructions are in execution order."""
    *lines, root_line = hlo_text.partition("\nENTRY ")[2].partition("\n}")[0].splitlines()
    buffers_by_name: dict[str, Buffer] = {}

    def find_operands(line: str) -> list[Buffer]:
        return [buffers_by_name[name] for name in re.findall(r"%([\w.-]+)", line) if name in buffers_by_name]

    for index, line in enumerate(lines):
        operands = find_operands(line)
        for operand in operands:
            operand.last_index = index
        if not (match := ARRAY_INSTRUCTION.match(line)):
            continue
        name, bits, shape, opcode = match.groups()
        if opcode == "bitcast" and operands:  # A view of its operand.
            buffers_by_name[name] = operands[0]
        elif opcode not in ("bitcast", "parameter", "constant"):
            element_count = math.prod(map(int, re.findall(r"\d+", shape)))
            buffers_by_name[name] = Buffer(element_count * int(bits or 8) // 8, index, index)
    outputs = set(find_operands(root_line))
    return [buffer for buffer in dict.fromkeys(buffers_by_name.values()) if buffer not in outputs]


def choose_workspace_sizes(buffers: Iterable[Buffer]) -> list[int]:
    """Returns the byte count of each workspace array, or [] if a workspace is not worthwhile.

    As in XLA's buffer assignment, each buffer, largest first, takes the smallest array that is free while it is live.
    """
    arrays: list[list[Buffer]] = []
    for buffer in sorted(buffers, key=lambda buffer: -buffer.byte_count):
        if buffer.byte_count < MIN_BUFFER_BYTES:
            break
        for assigned_buffers in reversed(arrays):
            if not any(map(buffer.overlaps, assigned_buffers)):
                assigned_buffers.append(buffer)
                break
        else:
            arrays.append([buffer])
    sizes = [assigned_buffers[0].byte_count for assigned_buffers in arrays]
    return sizes if sum(sizes) >= MIN_WORKSPACE_BYTES else []
