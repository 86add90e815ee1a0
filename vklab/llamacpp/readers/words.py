"""The words that pasted text uses for sides, tests and settings."""

import re
from typing import NamedTuple

BEFORE_WORDS = ("before", "master", "main", "baseline", "unpatched")
AFTER_WORDS = ("after", "pr", "patched")
SIDE = re.compile(rf"\b(?:{'|'.join(BEFORE_WORDS + AFTER_WORDS)})\b", re.I)

PLUS_MINUS = r"(?:±|Â±|┬▒|\ufffd|\+/?-)"  # also as Windows consoles garble it

# llama-bench gives a field a short name in Markdown, and a long one in CSV and JSON.
LONG_NAMES = {
    "dev": "devices",
    "dio": "use_direct_io",
    "embd": "embeddings",
    "fa": "flash_attn",
    "fitc": "fit_min_ctx",
    "fitt": "fit_target",
    "lm": "load_mode",
    "mmap": "use_mmap",
    "ngl": "n_gpu_layers",
    "nkvo": "no_kv_offload",
    "noh": "no_host",
    "nopo": "no_op_offload",
    "ot": "tensor_buft_overrides",
    "rpk": "repack",
    "sm": "split_mode",
    "threads": "n_threads",
    "ts": "tensor_split",
}
# llama-bench's Markdown leaves out a setting that has its default. These defaults are the same in every build.
DEFAULT_SETTINGS = {
    "n_batch": "2048",
    "n_ubatch": "512",
    "n_cpu_moe": "0",
    "type_k": "f16",
    "type_v": "f16",
    "cpu_mask": "0x0",
    "cpu_strict": "0",
    "poll": "50",
    "main_gpu": "0",
    "split_mode": "layer",
    "devices": "auto",
    "tensor_split": "0.00",
    "tensor_buft_overrides": "none",
    "no_kv_offload": "0",
    "no_op_offload": "0",
    "no_host": "0",
    "use_mmap": "1",
    "use_direct_io": "0",
    "load_mode": "auto",
    "lazy_mode": "auto",
    "embeddings": "0",
    "repack": "1",
    "fit_target": "0",
    "fit_min_ctx": "0",
}

_TOKENS = r"\d{1,3}(?:,\d{3})+|\d+"
TEST = re.compile(
    rf"""\b(?=(?:pp|tg)\ ?\d)
    (?:pp\ ?(?P<prompt>{_TOKENS}))?
    (?:\ ?\+\ ?(?=tg))?
    (?:tg\ ?(?P<generated>{_TOKENS}))?
    (?:\ ?@\ ?(?:d|pp)\ ?=?\ ?(?P<depth>{_TOKENS}))?\b""",
    re.I | re.X,
)


class TokenCounts(NamedTuple):
    """One of llama-bench's tests, in tokens."""

    prompt: int
    generated: int
    depth: int

    @classmethod
    def from_match(cls, match: re.Match[str]) -> "TokenCounts":
        return cls(*(int(digits.replace(",", "")) for digits in match.groups("0")))

    @property
    def name(self) -> str:
        """As llama-bench spells it."""
        phases = []
        if self.prompt:
            phases.append(f"pp{self.prompt}")
        if self.generated:
            phases.append(f"tg{self.generated}")
        name = "+".join(phases)
        return f"{name} @ d{self.depth}" if self.depth else name
