"""No command's output replaces one of its inputs."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.helpers import SHADERS
from vklab.cli import main, make_parser
from vklab.cli.outputs import check_outputs

CONFIG = dict(
    model_type="mixtral",
    num_local_experts=4,
    num_experts_per_tok=2,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=1,
)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Inputs of every kind, in the current folder."""
    monkeypatch.chdir(tmp_path)
    texts = {
        "config.json": json.dumps(CONFIG),
        "my model/config.json": json.dumps(CONFIG),
        "blobs/12ab": json.dumps(CONFIG),
        "m-00001-of-00002.gguf": "GGUF",
        "m-00002-of-00002.gguf": "GGUF",
        "build/libggml-base.so": "a library",
        "checkout/shaders/topk_moe.comp": "a shader",
        "mine.comp": '#include "part.glsl"',
        "part.glsl": "a part",
    }
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("snapshot").mkdir()
    Path("snapshot/config.json").symlink_to("../blobs/12ab")
    Path("link.csv").symlink_to("my model/config.json")
    os.link("config.json", "hard link.csv")
    return texts


@pytest.mark.parametrize(
    "line",
    [
        "bench --preset config.json --output config.json",
        "bench --preset granite-1b config.json:q4_0 --output ./config.json",
        "bench --preset config.json --output 'hard link.csv'",
        "bench --preset 'my model' --output 'my model/config.json'",
        "bench --preset 'my model' --output link.csv",
        "bench --preset snapshot --output snapshot/config.json",
        "bench --preset m-00001-of-00002.gguf --output m-00002-of-00002.gguf",
        "bench --engine vklab build,backend=cpu --output build/libggml-base.so",
        "bench --engine ggml,shaders=checkout --output checkout/shaders/topk_moe.comp",
        "bench --shader mine.comp --from naive --output part.glsl",
        "profile --preset config.json --perfetto config.json",
        "compare naive matvec --presets config.json --markdown config.json",
        "compare build ggml --markdown build/libggml-base.so",
        "compare ggml ggml --model m-00001-of-00002.gguf --markdown m-00002-of-00002.gguf",
        "compare ggml ggml --model granite-1b '--llama-bench=-fa 1 -m blobs/12ab' --markdown blobs/12ab",
    ],
)
def test_an_output_that_is_an_input_is_refused(line, files, capsys):
    words = shlex.split(line)
    assert main(words) == 2
    assert f"{Path(words[-1])} is an input" in capsys.readouterr().err
    assert {name: Path(name).read_text() for name in files} == files


def test_vklabs_own_shaders_are_inputs_too():
    arguments = make_parser().parse_args(["bench", "--output", str(SHADERS / "matvec" / "naive.comp")])
    with pytest.raises((ValueError, PermissionError), match=r"naive\.comp"):
        check_outputs(arguments)


def test_two_outputs_may_not_be_one_file(files, capsys):
    assert main(["profile", "--perfetto", "a.svg", "--chart", "./a.svg"]) == 2
    assert re.search(r"a\.svg .*twice", capsys.readouterr().err)


def test_results_may_lie_beside_the_model(files):
    Path("my model/results.csv").write_text("earlier")
    assert main(["bench", "--preset", "my model", "--tokens", "1", "--output", "my model/results.csv"]) == 0
    assert Path("my model/results.old.csv").read_text() == "earlier"
