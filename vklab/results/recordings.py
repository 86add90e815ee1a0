"""The files of `vklab record`: the table of one experiment, with the device and the shaders that made it."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from vklab.files import FilePath, check_path, replace_file
from vklab.gpu.shader import shader_digests, shader_files, shader_hash
from vklab.results.files import is_results_file, load_results, save_results
from vklab.results.table import ESSENTIAL

SHADERS_RUN = "shaders_run"  # the column for what `describe_shaders` gives. Earlier releases did not write it.


def describe_shaders(files: Collection[str]) -> str:
    """These files of vklab's shaders as words, each "FILE=DIGEST"."""
    return " ".join(f"{file}={digest}" for file, digest in shader_digests().items() if file in files)


def recorded_label(device: str, recorded_hash: object, shaders_run: str) -> str:
    """What to call a device's recording. Without `shaders_run`, the `shader_hash` of all shaders decides."""
    if shaders_run:
        is_current = set(shaders_run.split()) <= set(describe_shaders(shader_files()).split())
    else:
        is_current = str(recorded_hash) == shader_hash()
    if is_current:
        return f"recorded on {device}"
    return f"recorded on {device}, with earlier shaders"


def save_recording(table: pd.DataFrame, device_label: str, files_run: Collection[str], path: Path) -> None:
    """The rows of a sweep are saved as results, and any other table as plain CSV."""
    table = table.reset_index(drop=True).assign(device=device_label, shader_hash=shader_hash())
    table.loc[0, SHADERS_RUN] = describe_shaders(files_run)  # too long to repeat in each row
    if set(ESSENTIAL) <= set(table.columns):
        save_results(table, path)
    else:
        replace_file(path, table.to_csv(index=False, lineterminator="\n"))


def load_recording(path: FilePath) -> pd.DataFrame:
    """Read a table that `vklab record` wrote. Needs no device.

    Its `device` column, which charts print, begins "recorded on". It ends "with earlier shaders" if a shader that
    it ran has changed since.

    Args:
        path: The CSV file.
    """
    path = check_path("path", path)
    table = load_results(path) if is_results_file(path) else pd.read_csv(path, keep_default_na=False, na_values=[""])
    if table.empty or not {"device", "shader_hash"} <= set(table.columns):
        raise ValueError(f"{path} is not a recording: it needs rows with a device and a shader_hash")
    shaders_run = " ".join(table.pop(SHADERS_RUN).dropna()) if SHADERS_RUN in table else ""
    first = table.iloc[0]
    return table.assign(device=recorded_label(first["device"], first["shader_hash"], shaders_run))
