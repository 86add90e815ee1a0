"""Four of our shaders, each with a fault that has broken MoE kernels elsewhere."""

from dataclasses import dataclass

from vklab.gpu.shader import read_shader
from vklab.workbench.edits import read_start


@dataclass(frozen=True)
class Exercise:
    """`start` with `wrong` in place of `right`. It passes on an ordinary input, and fails the hard `case`."""

    start: str
    case: str
    right: str
    wrong: str

    @property
    def source(self) -> str:
        _, file = read_start(self.start)
        return read_shader(file).replace(self.right, self.wrong)


EXERCISES = {
    1: Exercise(
        "tiled_serial:gather/serial.glsl",
        "one expert twice in a token",
        "found++;",
        "found++;\n        slot += top_k - 1 - slot % top_k;  // on to the next token",
    ),
    2: Exercise(
        "naive",
        "too many workgroups",
        "invocation_index / ROWS, row = invocation_index",
        "gl_GlobalInvocationID.x / ROWS, row = gl_GlobalInvocationID.x",
    ),
    3: Exercise("chain:router/chain_argsort.comp", "ties", "b.x > a.x || (b.x == a.x && b.y < a.y);", "b.x > a.x;"),
    4: Exercise("fused:include/top_k.glsl", "k above the subgroup size", "rank - first == lane", "rank == lane"),
}
