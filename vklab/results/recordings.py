"""The files of `vklab record`: the table of one experiment, with the device and the shaders that made it."""

from pathlib import Path

import pandas as pd

from vklab.files import FilePath, check_path, replace_file
from vklab.gpu.shader import shader_hash
from vklab.results.files import VERSION_COLUMN, load_results, save_results
from vklab.results.table import ESSENTIAL, recorded_label


def save_recording(table: pd.DataFrame, device_label: str, path: Path) -> None:
    """The rows of a sweep are saved as results, and any other table as plain CSV."""
    table = table.reset_index(drop=True).assign(device=device_label, shader_hash=shader_hash())
    if set(ESSENTIAL) <= set(table.columns):
        save_results(table, path)
    else:
        replace_file(path, table.to_csv(index=False, lineterminator="\n"))


def load_recording(path: FilePath) -> pd.DataFrame:
    """Read a table that `vklab record` wrote. Needs no device.

    Its `device` column, which charts print, begins "recorded on". It ends "with earlier shaders" if any of vklab's
    shaders has changed since.

    Args:
        path: The CSV file.
    """
    path = check_path("path", path)
    table = pd.read_csv(path, keep_default_na=False, na_values=[""])
    if table.empty or not {"device", "shader_hash"} <= set(table.columns):
        raise ValueError(f"{path} is not a recording: it needs rows with a device and a shader_hash")
    if VERSION_COLUMN in table:
        table = load_results(path)
    first = table.iloc[0]
    return table.assign(device=recorded_label(first["device"], first["shader_hash"]))
