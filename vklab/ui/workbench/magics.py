"""The notebook's commands."""

from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class
from IPython.core.magic_arguments import MagicArgumentParser
from IPython.display import display

from vklab.arguments import check_choice, split_words
from vklab.errors import Unsupported
from vklab.gpu.shader import read_shader
from vklab.kernels.names import USER_SHADERS, check_own_name
from vklab.models import find_spec
from vklab.ui.workbench.page import PLAIN_TEXT, render
from vklab.workbench.edits import read_start
from vklab.workbench.exercises import EXERCISES
from vklab.workbench.options import add_shader_options, shader_from
from vklab.workbench.review import review

_MISTAKES = (ValueError, OSError, Unsupported)
_EXERCISE_NAMES = {number: f"exercise_{number}" for number in EXERCISES}  # these join no sweep or playground

_PARSER = MagicArgumentParser(prog="%%shader")
_PARSER.add_argument("name", help="yours, for sweeps and the playground")
add_shader_options(_PARSER)
_PARSER.add_argument("--file", type=Path, help="with %%shader: work in this file, which is made if it is missing")
_PARSER.add_argument("--case", action="append", default=[], help='also try this hard case, or "all"')
_PARSER.add_argument("--preset", help="the model to time: a preset, a file or a hub id")
_PARSER.add_argument("--weights", metavar="FORMAT", help="to check and time; with --grid, f32 unless given")
_PARSER.add_argument("--tokens", type=int, metavar="N", help="the batch to time")
_PARSER.add_argument("--subgroup-size", type=int, metavar="N")
_PARSER.add_argument("--device", help="an index, or part of a name")
_PARSER.add_argument("--forget", action="store_true", help="with %%shader: remove it from the variants")


@magics_class
class Workbench(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._cell = ""  # the text of the running cell; unknown in the one that loads the extension
        shell.events.register("pre_run_cell", lambda info: setattr(self, "_cell", info.raw_cell.strip()))

    @property
    def _alone_in_cell(self) -> bool:
        return len(self._cell.splitlines()) == 1

    @line_cell_magic
    def shader(self, line: str, cell: str | None = None) -> None:
        """`%shader NAME --from VARIANT[:FILE]` fills its cell with one of our shaders, as a `%%shader` cell.

        Running that checks the shader, and times it beside the original. With `--grid` in place of `--from`, it is a
        kernel from scratch. `%shader` alone lists the options.
        """
        try:
            self._shader(line, cell)
        except _MISTAKES as error:
            raise UsageError(str(error)) from None

    @line_magic
    def exercise(self, line: str) -> None:
        """`%exercise 1` fills its cell with a faulty shader, and checks it."""
        if line.strip() not in map(str, EXERCISES):
            raise UsageError(f"the exercises are {', '.join(map(str, EXERCISES))}; not {line.strip()!r}")
        exercise = EXERCISES[int(line)]
        line = f'{_EXERCISE_NAMES[int(line)]} --from {exercise.start} --case "{exercise.case}"'
        self._fill_cell(line, exercise.source)
        self.shell.run_cell_magic("shader", line, exercise.source)

    def _fill_cell(self, line: str, source: str) -> None:
        """A cell that holds more than the command is left as it is, and the shader gets a new one below."""
        self.shell.set_next_input(f"%%shader {line}\n{source.rstrip()}", replace=self._alone_in_cell)

    def _shader(self, line: str, cell: str | None) -> None:
        if not line.strip():
            raise UsageError(f"a name is required\n{_PARSER.format_help()}")
        options = _PARSER.parse_args(split_words(line))
        if cell is not None and (options.file or options.forget):
            raise ValueError("--file and --forget go with %shader, on a line of its own")
        if options.forget:
            check_choice("the shader to forget", options.name, USER_SHADERS)
            del USER_SHADERS[options.name]
            return
        if options.tunable and not options.grid:
            raise ValueError("--tunable goes with --grid")
        ours = read_shader(read_start(options.start or "plain")[1])
        spec = find_spec(options.preset) if options.preset else None
        path = options.file and options.file.expanduser()
        # A cell's first line is the command: count it, so that errors name the lines that the editor shows.
        source = path if path and path.exists() else "\n" + (ours if cell is None else cell)
        variant = check_own_name(shader_from(options, options.name, source))
        output = display({"text/plain": f"Compiling and checking {options.name} …"}, raw=True, display_id=True)
        shown = {"text/plain": ""}
        try:
            if path and not path.exists():
                path.write_text(ours, encoding="utf-8")
                print(f"Wrote {path}. Edit it, and run this cell again.")
            where = options.subgroup_size, options.device, options.weights
            shown = render(review(variant, options.case, spec, options.tokens, *where))
            if self._cell.startswith("%%shader") or (self._alone_in_cell and not path):
                shown["text/html"] += PLAIN_TEXT
        finally:
            output.update(shown, raw=True)
        if options.name not in _EXERCISE_NAMES.values():  # only now, so that a command that is refused changes nothing
            USER_SHADERS[options.name] = variant
        if cell is None and not path:
            self._fill_cell(line, ours)
