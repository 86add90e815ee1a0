"""Record which experts a model picks for each token of a text, as an array [layers, tokens, top_k] in a .npy file.

It needs torch and transformers, which vklab does not install, and downloads the model (2.7 GB for the default).
The trace of lesson 06 is what this writes:

    python scripts/record_routing.py notebooks/data/routing-text.txt notebooks/data/routing-granite-1b.npy

That text is in the public domain. It is the opening of the First Book of Isaac Newton's Opticks (fourth edition,
London, 1730), as transcribed by Suzanne Lybarger, Steve Harris, Josephine Paolucci and the Online Distributed
Proofreading Team. The copy is src/testdata/Isaac.Newton-Opticks.txt of Go 1.19.8, with its paragraphs unwrapped and
the underscores that mark italics removed.
"""

import argparse
from pathlib import Path

import numpy as np


def record(model_name: str, text: str, tokens: int) -> np.ndarray:
    """The model reads the text as it is, with no chat template, in float32. Each token's best expert comes first."""
    import torch  # here, so that --help works without them
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    top_k = getattr(AutoConfig.from_pretrained(model_name), "num_experts_per_tok", None)
    if not top_k:
        raise ValueError(f"{model_name} is not a Mixture-of-Experts model: its config has no num_experts_per_tok")
    token_ids = AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt").input_ids[:, :tokens]
    if token_ids.shape[1] < tokens:
        raise ValueError(f"the text has only {token_ids.shape[1]} tokens: give a longer one, or a smaller --tokens")
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)

    layers = []

    def keep_ids(router: torch.nn.Module, inputs: tuple, outputs: tuple) -> None:
        for output in outputs:  # a router also returns logits and weights, in an order that differs between models
            if output.dtype == torch.int64 and output.shape == (tokens, top_k):
                layers.append(output.numpy())

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(keep_ids)
    with torch.inference_mode():
        model.base_model(token_ids, use_cache=False)
    if not layers:
        raise ValueError(f"no router of {model_name} returned its ids; this script needs transformers 5.27 or later")
    return np.stack(layers).astype(np.min_scalar_type(np.max(layers)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument("output", type=Path, help="the .npy file to write")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub id or a folder")
    parser.add_argument("--tokens", type=int, default=512, help="how many, from the start (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error(f"--tokens must be 1 or more, not {arguments.tokens}")
    if arguments.output.suffix != ".npy" or not arguments.output.parent.is_dir():
        parser.error(f"output must be a .npy file in a folder that exists, not {arguments.output}")
    try:
        ids = record(arguments.model, arguments.text.read_text(encoding="utf-8-sig"), arguments.tokens)
    except (ValueError, OSError, ImportError) as error:
        parser.error(str(error))
    np.save(arguments.output, ids)
    print(f"Wrote ids {list(ids.shape)} to {arguments.output}")


if __name__ == "__main__":
    main()
