"""ggml's encoders, for `quantize(…, encoder=Ggml())`. They run in a child process, since ggml aborts on an error."""

import ctypes
import os
import threading
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from vklab.bench.child import Child, ChildError
from vklab.errors import Unsupported
from vklab.llamacpp.build import HOW_TO_GET_GGML
from vklab.moe.formats import GGML_FORMATS
from vklab.parallel import parallel_map

# By base library. A child stays for the next call, because starting one takes longer than encoding most matrices.
_children: dict[Path, Child] = {}
_one_call_at_a_time = threading.Lock()


def encode_rows(base_library: Path, rows: np.ndarray, format: str, time_limit_s: float) -> np.ndarray:
    """float32 [rows, cols] → uint8 [rows, bytes], by this libggml-base."""
    with _one_call_at_a_time:
        if base_library not in _children:
            _children[base_library] = Child(_LoadedEncoders, base_library, env={"GGML_NO_BACKTRACE": "1"})
        try:
            return _children[base_library].call("encode", rows, format, timeout_s=time_limit_s)
        except ChildError as error:
            raise Unsupported(f"{base_library} could not encode {format}: {error}") from None


class _LoadedEncoders:
    """The child's side."""

    def __init__(self, base_library: Path) -> None:
        try:
            library = ctypes.CDLL(str(base_library))
            self._quantize = library.ggml_quantize_chunk
            self._needs_importance = library.ggml_quantize_requires_imatrix
        except (OSError, AttributeError) as error:
            raise Unsupported(f"ggml in {base_library.parent} cannot be used: {error}. {HOW_TO_GET_GGML}") from None
        self._quantize.restype = c_size_t
        self._quantize.argtypes = [c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p]
        self._needs_importance.restype = c_bool
        self._needs_importance.argtypes = [c_int]

    def encode(self, rows: np.ndarray, format: str) -> np.ndarray:
        encoding = GGML_FORMATS[format]
        ggml_type = int(encoding.ggml_type)
        cols = rows.shape[1]
        # Some formats cannot be encoded without an importance matrix. They get one in which all columns count alike.
        ones = np.ones(cols, np.float32)
        importance = ones.ctypes.data if self._needs_importance(ggml_type) else None

        def encode_part(part: np.ndarray) -> np.ndarray:
            blocks = np.zeros((len(part), encoding.bytes_for(cols)), np.uint8)
            written = self._quantize(ggml_type, part.ctypes.data, blocks.ctypes.data, 0, len(part), cols, importance)
            if written != blocks.size:
                raise Unsupported(f"This ggml's blocks of {format} have another size than the gguf package's")
            return blocks

        parts = np.array_split(np.ascontiguousarray(rows, np.float32), min(len(rows), os.cpu_count() or 1))
        return np.vstack(parallel_map(encode_part, parts))
