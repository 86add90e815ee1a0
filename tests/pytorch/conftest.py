"""All but one of these files need torch and transformers. docs/transformers.md says how to run them."""

import sys
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(__file__).parent
sys.path.insert(0, str(FOLDER))  # for small_models

if not find_spec("transformers"):
    collect_ignore = [path.name for path in FOLDER.glob("test_*.py") if path.name != "test_without_torch.py"]
