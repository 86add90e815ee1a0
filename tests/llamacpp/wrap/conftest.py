"""llama.cpp's programs, with and without `vklab wrap`."""

import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import vklab
from tests.helpers import NOTEBOOKS
from tests.llamacpp.wrap.small_models import PROGRAMS

TEXT = NOTEBOOKS / "data" / "routing-text.txt"
# Lavapipe takes a minute to compile ggml's dense products. This also leaves the experts as the only difference.
DENSE_ON_CPU = ["-ot", r"^(?!.*(_exps\.|ffn_gate_inp\.|exp_probs_b|norm))=CPU", "-nkvo", "--no-op-offload"]
# Without it, a model whose shared expert is on the CPU gives other logits in each run, wrapped or not.
SYNCHRONOUS = {"GGML_VK_DISABLE_ASYNC": "1"}


@dataclass
class Quality:
    """Against llama.cpp's CPU backend."""

    perplexity_ratio: float
    divergence: float
    stderr: str


def read_predictions(path):
    """From llama-perplexity's file: log-probabilities [scored tokens, vocabulary], and the tokens that followed.

    The program would print the divergence itself, but it may exit before its log is written.
    """
    context, vocabulary, chunks = np.fromfile(path, np.int32, 3, offset=8)
    tokens = np.fromfile(path, np.int32, chunks * context, offset=20).reshape(chunks, context)
    record = np.dtype([("scale", "f4"), ("least", "f4"), ("codes", "u2", vocabulary)])
    records = np.fromfile(path, record, offset=20 + tokens.nbytes)
    logits = records["codes"] * records["scale"][:, None].astype(np.float64)
    log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return log_probabilities, tokens[:, context // 2 + 1 :].ravel()


class Llama:
    """The programs in $VKLAB_LLAMA_BIN, by default those of this environment."""

    folder = PROGRAMS
    dense_on_cpu = DENSE_ON_CPU

    def __init__(self, scratch):
        self.text = scratch / "text.txt"
        self.text.write_bytes(TEXT.read_text(encoding="utf-8").encode("ascii", "ignore"))
        self._logits = scratch / "logits"
        device = vklab.open_device()
        self.env = dict(os.environ, GGML_VK_VISIBLE_DEVICES=str(device.index))
        if device.capabilities.is_lavapipe:  # where ggml's matrix shaders are wrong, and slow to compile
            self.env |= {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}

    def command(self, program, *arguments, wrap=()):
        """`wrap` has the options of `vklab wrap`, or is None for llama.cpp alone."""
        prefix = [] if wrap is None else [sys.executable, "-m", "vklab", "wrap", *wrap, "--"]
        return [*map(str, prefix), str(self.folder / program), *map(str, arguments)]

    def run(self, program, *arguments, wrap=(), env=None):
        command = self.command(program, *arguments, wrap=wrap)
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=self.env | (env or {}))
        assert result.returncode == 0, result.stderr[-3000:]
        return result

    def quality(self, model, *options, wrap=(), env=None):
        """Each chunk of 64 tokens runs as batches of 60 and 4, and so on a tiled kernel and on a mat-vec."""
        common = ["-m", model, "-f", self.text, "-c", 64, "-b", 64, "-ub", 60, "--chunks", 4, "-t", 1, "-fa", "off"]
        common += ["-ctk", "f32", "-ctv", "f32"]  # rounding to f16 would tip some near-ties between two experts
        common += ["-fit", "off", "--save-all-logits", self._logits, *DENSE_ON_CPU, *options]
        self.run("llama-perplexity", *common, "-dev", "none", wrap=None)
        expected, following = read_predictions(self._logits)
        self._logits.unlink()
        result = self.run("llama-perplexity", *common, wrap=wrap, env=SYNCHRONOUS | (env or {}))
        predicted, _ = read_predictions(self._logits)

        losses = expected - predicted
        perplexity_ratio = np.exp(losses[np.arange(len(following)), following].mean())
        divergence = (np.exp(expected) * losses).sum(axis=1).mean()
        return Quality(perplexity_ratio, divergence, result.stderr)


@pytest.fixture
def llama(tmp_path):
    return Llama(tmp_path)
