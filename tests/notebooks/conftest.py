"""These tests import the folder notebooks/lessons as the notebooks do."""

import sys

import nbformat
import pandas as pd
import pytest

import vklab
from vklab.cli.record import definitions_in
from vklab.paths import DATA, NOTEBOOKS

sys.path.insert(0, str(NOTEBOOKS))


@pytest.fixture
def recorded():
    """The H100's table for an experiment's name."""
    return lambda name: vklab.load_recording(DATA / f"h100-{name}.csv")


@pytest.fixture
def defined_in():
    """What a notebook's first cell and its experiments define."""
    return lambda name: definitions_in(NOTEBOOKS / f"{name}.ipynb")


@pytest.fixture
def words():
    """The text and the tables among the parts of a panel. Each chart must be valid Vega-Lite."""

    def of(parts):
        texts = []
        for part in parts:
            if isinstance(part, str):
                texts.append(part)
            elif isinstance(part, pd.DataFrame):
                texts.append(part.to_csv(index=False))
            else:
                part.to_dict()
        return "\n".join(texts)

    return of


@pytest.fixture
def cell_with():
    """The one cell of a notebook that holds this text."""

    def find(notebook, text):
        cells = nbformat.read(NOTEBOOKS / f"{notebook}.ipynb", 4).cells
        (source,) = [cell.source for cell in cells if text in cell.source]
        return source

    return find
