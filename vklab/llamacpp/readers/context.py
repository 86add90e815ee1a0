"""What the headings, banners and commands above a measurement say about it."""

import re
from dataclasses import dataclass, field

from vklab.llamacpp.readers.columns import Fields
from vklab.llamacpp.readers.words import SIDE

DEFAULT_REPEATS = 5  # llama-bench's

_BANNERS = (
    re.compile(r"ggml_vulkan: (?P<index>\d+) = (?P<device>.+?)(?: \((?P<driver>[^()]*)\))? \| (?P<features>.*)"),
    re.compile(r"Device (?P<index>\d+): (?P<device>.+?), (?:compute capability|gfx).*"),  # CUDA and HIP
    re.compile(r"Device description: (?P<device>.+)"),  # test-backend-ops
)
_BACKEND = re.compile(r"Backend \d+/\d+(?:: | \()(?P<name>\w+)\)?")
# A command with its options, up to a pipe or the end of a code span. Quoted options may hold either.
_COMMAND = re.compile(
    r"""(?P<tool>llama[- ](?:batched-|sweep-)?bench|test-backend-ops)(?:\.exe)?["']?
    \ (?:perf\b|--?\w)(?:"[^"]*"|'[^']*'|[^`|])*""",
    re.X,
)
_VARIABLE = re.compile(r"""\b[A-Z][A-Z0-9_]*=(?:"[^"]*"|'[^']*'|[^\s;]*)""")
_LOG = re.compile(
    r"""((?=\w*_)[\w.()]+\ ?|main|load|warning|llama-bench|Device\ memory):\ \S  # a function's or a program's name
    | WARNING
    | \d+\.\d\d\.\d{3}  # a timestamp
    | (```|~~~)\w*$
    | OK$ | Testing\ \d+\  | Skipping | \d+/\d+\ \w+\ passed | Backend\ \w+:\   # test-backend-ops
    | .*-bench\S*\ -  # another benchmark's command
    | =+\ Repacked""",
    re.X,
)
_MOST_WORDS_OF_A_SIDE = 4


def is_banner_or_command(line: str) -> bool:
    return bool(_match_banner(line) or _COMMAND.search(line))


def _match_banner(line: str) -> Fields | None:
    for pattern in _BANNERS:
        match = pattern.fullmatch(line)
        if match:
            return match.groupdict()
    return None


def banner_columns(banner: str) -> dict[str, str]:
    """The driver and the features that Vulkan's banner lists, such as `matrix_cores`. Several devices' are joined."""
    values: dict[str, list[str]] = {}
    for line in banner.splitlines():
        parts = _match_banner(line) or {}
        if parts.get("driver"):
            values.setdefault("driver", []).append(parts["driver"])
        for name, value in re.findall(r"(\w[\w ]*): ([^|]+)", parts.get("features", "")):
            values.setdefault(name.lower().replace(" ", "_"), []).append(value.strip())
    return {name: ", ".join(each_device) for name, each_device in values.items()}


@dataclass
class RowContext:
    """What holds for the rows to come: `common` for those of every tool, and `by_tool` for one tool's."""

    common: Fields = field(default_factory=dict)
    by_tool: dict[str, Fields] = field(default_factory=dict)
    _has_new_banner: bool = False  # since the last row
    _has_new_command: bool = False

    def fields_for(self, tool: str) -> Fields:
        return self.common | banner_columns(self.common.get("banner") or "") | self.by_tool.get(tool, {})

    def read(self, lines: list[str], within_table: bool) -> None:
        """Take in the lines since the last row."""
        self._has_new_banner = False
        self._has_new_command = False
        for line in lines:
            if banner := _match_banner(line):
                self._read_banner(line, banner)
            elif backend := _BACKEND.fullmatch(line):
                self.by_tool["test-backend-ops"] = {"backend": backend["name"]}
                self._forget_device()
            elif "n_kv_max = " in line:
                settings = dict(re.findall(r"(\w+) = (-?\d+)", line))
                self.by_tool |= {"llama-batched-bench": settings, "llama-sweep-bench": settings}
            elif command := _COMMAND.search(line):
                self._read_command(command)
            elif not _LOG.match(line):
                self._read_prose(line, within_table)

    def _read_banner(self, line: str, banner: Fields) -> None:
        is_further_device = self._has_new_banner and int(banner.get("index", 0)) > 0
        if is_further_device:
            self.common["device"] += f", {banner['device']}"
            self.common["banner"] += f"\n{line}"
        else:
            self.common |= {"device": banner["device"], "banner": line}
        self._has_new_banner = True

    def _forget_device(self) -> None:
        self.common |= {"device": None, "banner": None}
        self._has_new_banner = False

    def _read_command(self, command: re.Match[str]) -> None:
        variables = _VARIABLE.findall(command.string[: command.start()])
        self.common.pop("environment", None)
        if variables:
            self.common["environment"] = " ".join(sorted(variables))
        self._has_new_command = True
        if command["tool"] in ("llama-bench", "llama bench"):
            self.by_tool["llama-bench"] = {"repeats": _repeats_of(command[0])}

    def _read_prose(self, line: str, within_table: bool) -> None:
        """Prose is a heading for what follows. Between two rows it is taken for a log, unless it looks like one."""
        heading = re.sub(r"</?[a-z][^<>]*>", "", line).strip("#*`=-:_,;| ")
        if not heading:
            return
        side = _side_of(heading)
        is_marked_up = line.startswith(("#", "*", "<")) or line.endswith(":")
        if within_table and not side and not is_marked_up:
            return
        self.common |= {"heading": heading, "side": side}
        if not self._has_new_command:
            self.common.pop("environment", None)
        if not self._has_new_banner and heading.lower() != side:  # a bare "after:" is still about the same device
            self._forget_device()


def _repeats_of(command: str) -> int | None:
    given = re.findall(r" (?:-r|--repetitions) (\S+)", command)
    if given:
        return int(given[-1]) if given[-1].isdecimal() else None
    is_whole_command = re.search(r" (-m|--model|-hf) ", command)
    return DEFAULT_REPEATS if is_whole_command else None


def _side_of(heading: str) -> str | None:
    """The side that a heading names, if it is short and plain."""
    words = heading.lower()
    if len(words.split()) > _MOST_WORDS_OF_A_SIDE or re.search(r"\b(without|w|no|not|vs)\b|\?", words):
        return None
    sides = re.findall(r"\b(before|after)\b", words) or SIDE.findall(words)  # "before this PR" is before
    return sides[0] if len(sides) == 1 else None
