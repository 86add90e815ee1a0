"""What became of one piece of work in the child process."""

import time
from dataclasses import dataclass, field
from typing import Any

PHASES = ("compile", "pipeline creation", "run")


@dataclass
class Trace:
    """How far the child has come."""

    phase: str = ""  # the latest to begin
    since: float | None = None  # by time.monotonic, while that phase lasts
    seconds: dict[str, float] = field(default_factory=dict)
    messages: list[str] | None = None  # the validation layer's first; None if it is off

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.since if self.since else 0

    def end_phase(self) -> None:
        if self.since:
            self.seconds[self.phase] = self.seconds.get(self.phase, 0) + self.elapsed_s
        self.since = None


@dataclass(frozen=True)
class Report:
    """`value` is None if the work did not finish. A `fault` comes with a `script` that reproduces it."""

    value: Any
    trace: Trace
    fault: str = ""
    script: str = ""
    script_path: str = ""  # empty if it could not be saved

    @property
    def times(self) -> str:
        seconds = self.trace.seconds
        return ", ".join(f"{phase} {f'{seconds[phase]:.2f} s' if phase in seconds else '-'}" for phase in PHASES)

    def details(self) -> dict[str, str]:
        messages = self.trace.messages
        said = "off" if messages is None else "\n".join(messages) or "no messages"
        return {
            "phase": self.trace.phase or "before any shader was compiled",
            "times": self.times,
            "validation": "see above" if messages and messages[0] in self.fault else said,
            "to reproduce": self.script_path or self.script,
        }

    def __str__(self) -> str:
        if not self.fault:
            return f"No fault; {self.times}"
        return "\n".join([self.fault, *(f"  {label}: {text}" for label, text in self.details().items())])
