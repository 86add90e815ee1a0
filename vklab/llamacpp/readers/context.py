"""What the headings, banners and commands above a measurement say about it."""

import re

from vklab.llamacpp.readers.columns import Row
from vklab.llamacpp.readers.records import SIDES

BANNER = re.compile(
    r"ggml_vulkan: (\d+) = (.+?)(?: \([^()]*\))? \| .*|Device (\d+): (.+?), (?:compute capability|gfx).*"
    r"|()Device description: (.+)"
)
COMMAND = re.compile(r"""llama-bench(?:\.exe)?["']? -(?:"[^"]*"|'[^']*'|[^`|])*""")
_LOG = re.compile(
    r"((?=\w*_)[\w.()]+ ?|main|load|warning|llama-bench|Device memory): \S|WARNING|\d+\.\d\d\.\d{3}|(```|~~~)\w*$|OK$"
    r"|Testing \d+ |Skipping|\d+/\d+ \w+ passed|Backend \w+: |.*(test-backend-ops|-bench)\S* (perf|-)|=+ Repacked"
)


def read_context(context: dict[str, Row], lines: list[str], within_table: bool) -> None:
    """Update what holds for "every" tool's rows, and for each tool's own, from the lines since the last row.

    Within a table, text is taken for a log unless it has the form of a heading.
    """
    every, new_banner = context["every"], False
    for line in lines:
        heading = re.sub(r"</?[a-z][^<>]*>", "", line).strip("#*`=-:_,;| ")
        if banner := BANNER.fullmatch(line):
            index, device = (part for part in banner.groups() if part is not None)
            if index.strip("0") and new_banner:
                device, line = f"{every['device']}, {device}", f"{every['banner']}\n{line}"
            every["device"], every["banner"], new_banner = device, line, True
        elif backend := re.fullmatch(r"Backend \d+/\d+(?:: | \()(\w+)\)?", line):
            context["test-backend-ops"] = {"backend": backend[1]}
            every["device"], every["banner"], new_banner = None, None, False
        elif "n_kv_max = " in line:
            context["llama-batched-bench"] = context["llama-sweep-bench"] = dict(re.findall(r"(\w+) = (-?\d+)", line))
        elif command := COMMAND.search(line):
            given = re.findall(r" (?:-r|--repetitions) (\S+)", command[0])
            given = given or ["5" if re.search(r" (-m|--model|-hf) ", command[0]) else ""]  # a whole command's default
            context["llama-bench"] = {"repeats": int(given[-1]) if given[-1].isdecimal() else None}
        elif heading and not _LOG.match(line):
            sides = re.findall(r"\b(before|after)\b", heading.lower()) or re.findall(SIDES, heading.lower())
            is_unclear = len(heading.split()) > 4 or re.search(r"\b(without|w|no|not|vs)\b|\?", heading.lower())
            side = sides[0] if len(sides) == 1 and not is_unclear else None
            if side or not within_table or re.search(r"^[#*<]|:$", line):
                every |= {"heading": heading, "side": side}
                every |= {} if new_banner or heading.lower() == side else {"device": None, "banner": None}
