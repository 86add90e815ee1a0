"""The notebook's commands."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class
from IPython.core.magic_arguments import MagicArgumentParser
from IPython.display import display

from vklab.arguments import check_choice, split_words
from vklab.errors import Unsupported
from vklab.files import FilePath
from vklab.gpu.shader import read_shader
from vklab.kernels.names import USER_SHADERS, check_own_name
from vklab.kernels.variant import BaseVariant
from vklab.models import find_spec
from vklab.moe.spec import MoESpec
from vklab.ui.workbench.page import PLAIN_TEXT, render
from vklab.workbench.edits import read_start
from vklab.workbench.exercises import EXERCISES
from vklab.workbench.options import add_shader_options, shader_from
from vklab.workbench.review import review

_EXERCISE_NAMES = {number: f"exercise_{number}" for number in EXERCISES}  # these join no sweep or playground

_PARSER = MagicArgumentParser(prog="%%shader")
_PARSER.add_argument("name", help="yours, for sweeps and the playground")
add_shader_options(_PARSER)
_PARSER.add_argument("--file", type=Path, help="with %%shader: work in this file, which is made if it is missing")
_PARSER.add_argument("--case", action="append", default=[], help='also try this hard case, or "all"')
_PARSER.add_argument("--preset", help="the model to time: a preset, a file or a hub id")
_PARSER.add_argument("--weights", metavar="FORMAT", help="to check and time; with --grid, the one that it reads")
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
        shell.events.register("pre_run_cell", self._note_cell)

    @line_cell_magic
    def shader(self, line: str, cell: str | None = None) -> None:
        """`%shader NAME --from VARIANT[:FILE]` fills its cell with one of our shaders, as a `%%shader` cell.

        Running that checks the shader, and times it beside the original. With `--grid` in place of `--from`, it is a
        kernel from scratch. `%shader` alone lists the options.
        """
        if not line.strip():
            raise UsageError(f"a name is required\n{_PARSER.format_help()}")
        try:
            self._run_command(line, cell)
        except (ValueError, OSError, Unsupported) as error:  # the user's mistakes need no traceback
            raise UsageError(str(error)) from None

    @line_magic
    def exercise(self, line: str) -> None:
        """`%exercise 1` fills its cell with a faulty shader, and checks it."""
        numbers = [str(number) for number in EXERCISES]
        if line.strip() not in numbers:
            raise UsageError(f"the exercises are {', '.join(numbers)}; not {line.strip()!r}")
        exercise = EXERCISES[int(line)]
        command = f'{_EXERCISE_NAMES[int(line)]} --from {exercise.start} --case "{exercise.case}"'
        self._fill_cell(command, exercise.source)
        self.shell.run_cell_magic("shader", command, exercise.source)

    def _run_command(self, line: str, cell: str | None) -> None:
        options = _PARSER.parse_args(split_words(line))
        if cell is not None and (options.file or options.forget):
            raise ValueError("--file and --forget go with %shader, on a line of its own")
        if options.forget:
            check_choice("the shader to forget", options.name, USER_SHADERS)
            del USER_SHADERS[options.name]
            return
        if options.tunable and not options.grid:
            raise ValueError("--tunable goes with --grid")
        _, our_file = read_start(options.start or "plain")
        ours = read_shader(our_file)
        spec = find_spec(options.preset) if options.preset else None
        if options.file:
            variant = _shader_in_file(options, ours)
        else:
            # A cell's first line is the command: count it, so that errors name the lines that the editor shows.
            variant = _shader(options, "\n" + (ours if cell is None else cell))
        self._show_review(variant, spec, options)

        if options.name not in _EXERCISE_NAMES.values():  # only now, so that a command that is refused changes nothing
            USER_SHADERS[options.name] = variant
        if cell is None and not options.file:
            self._fill_cell(line, ours)

    def _show_review(self, variant: BaseVariant, spec: MoESpec | None, options: Namespace) -> None:
        output = display({"text/plain": f"Compiling and checking {options.name} …"}, raw=True, display_id=True)
        shown = {"text/plain": ""}  # what takes the place of that line after an error
        try:
            outcome = review(
                variant, options.case, spec, options.tokens, options.subgroup_size, options.device, options.weights
            )
            shown = render(outcome)
            cell_holds_glsl = self._cell.startswith("%%shader") or (self._is_alone_in_cell and not options.file)
            if cell_holds_glsl:
                shown["text/html"] += PLAIN_TEXT
        finally:
            output.update(shown, raw=True)

    def _note_cell(self, info: Any) -> None:
        self._cell = info.raw_cell.strip()

    @property
    def _is_alone_in_cell(self) -> bool:
        return len(self._cell.splitlines()) == 1

    def _fill_cell(self, line: str, source: str) -> None:
        """A cell that holds more than the command is left as it is, and the shader gets a new one below."""
        self.shell.set_next_input(f"%%shader {line}\n{source.rstrip()}", replace=self._is_alone_in_cell)


def _shader(options: Namespace, glsl: FilePath) -> BaseVariant:
    """A kernel from scratch is checked on one format. A later sweep must not hand it the blocks of another."""
    only_format = None
    if options.grid and not options.layout and not options.weights:
        options.layout = "f32"  # it reads floats, and so can take any format dequantized
    elif options.grid and options.layout in (None, "gguf"):
        only_format = options.weights or "f32"
    return check_own_name(shader_from(options, options.name, glsl, only_format))


def _shader_in_file(options: Namespace, ours: str) -> BaseVariant:
    """A file that is missing starts as our shader. It is written only once the options have been accepted."""
    path = options.file.expanduser()
    if path.exists():
        return _shader(options, path)
    variant = _shader(options, ours)
    path.write_text(ours, encoding="utf-8")
    print(f"Wrote {path}. Edit it, and run this cell again.")
    return variant
