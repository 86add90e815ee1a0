"""`vklab compare`: two builds, variants or files of results, as a table for a pull request."""

import argparse
from typing import Any

from vklab.cli.options import MANY, add_command, keep_earlier, path
from vklab.files import check_outputs, replace_file
from vklab.ui.comparison import ROUNDS, compare

_CHART_SUFFIXES = (".png", ".svg", ".pdf")


def add_parser(subparsers: Any) -> None:
    description = (
        "Prints a Markdown table for a pull request. The exit code is 1 if a side was wrong or crashed, "
        "or if no row could be compared."
    )
    summary = "compare two builds of ggml, two variants or two files of results"
    parser = add_command(subparsers, "compare", run, summary, description)
    side = 'a folder of ggml\'s libraries, "ggml", "vklab", a variant\'s name, or a file of results'
    parser.add_argument("before", help=side)
    parser.add_argument("after", help="the same, after the change")
    parser.add_argument("--presets", "--preset", metavar="NAME", help="models (default: to suit the device)", **MANY)
    parser.add_argument("--tokens", metavar="N", type=int, help="batches (default: to suit the device)", **MANY)
    parser.add_argument("--rounds", type=int, help=f"more give narrower intervals (default: {ROUNDS})")
    parser.add_argument("--markdown", metavar="FILE", type=path, help="also write the table to this file")
    parser.add_argument("--chart", metavar="FILE", type=path, help=f"write a chart: {', '.join(_CHART_SUFFIXES)}")


def run(arguments: argparse.Namespace) -> int:
    chart, markdown = arguments.chart, arguments.markdown
    if chart and chart.suffix.lower() not in _CHART_SUFFIXES:
        raise ValueError(f"--chart must end in one of {', '.join(_CHART_SUFFIXES)}, not {chart.name!r}")
    check_outputs([chart, markdown], [arguments.before, arguments.after])
    outcome = compare(
        arguments.before,
        arguments.after,
        arguments.presets,
        arguments.tokens,
        rounds=arguments.rounds,
        device=arguments.device,
    )
    print(outcome.markdown, end="", flush=True)
    for output in filter(None, (markdown, chart)):
        keep_earlier(output)
    if markdown:
        replace_file(markdown, outcome.markdown)
    if chart:
        outcome.chart().save(chart, format=chart.suffix.lower()[1:], ppi=144)
    return int(outcome.table["verdict"].isin(["wrong", "failed"]).any() or outcome.table["speedup"].isna().all())
