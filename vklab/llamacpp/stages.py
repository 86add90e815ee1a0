"""From ggml's stream of dispatches to layers and stages, by the names of the pipelines."""

import re
from itertools import pairwise

_DENSE = re.compile("(mul_mat_vec|matmul)_(?!id)")  # the router's logits
_EXPERTS = re.compile("(mul_mat_vec|matmul)_id")
_CONVERSION = re.compile("quantize|(contig_)?cpy|dequant")
_PART_OF_PRODUCT = re.compile("add_id|.*(split_k|stream_k)")


def split_layers(names: list[str], op: str, layers: int) -> list[range]:
    """A layer begins with its logits, or with the conversion of their input."""
    starts = [index * len(names) // layers for index in range(layers)]
    if op == "layer":
        starts = [index for index, name in enumerate(names) if _DENSE.match(name)] or starts
        starts = [start - bool(start and _CONVERSION.match(names[start - 1])) for start in starts]
    return [range(*ends) for ends in pairwise([0, *starts[1:], len(names)])]


def stages_of(names: list[str], op: str) -> list[str]:
    """For the dispatches of one layer, in the terms of vklab's own stages.

    A product may take a dispatch for each token, so it is the activation between them that tells down from the others.
    """
    products = [index for index, name in enumerate(names) if _EXPERTS.match(name)]
    if op == "topk_moe" or not products:
        return ["top_k"] * len(names)
    stages: list[str] = []
    for index, name in enumerate(names):
        if name.startswith("count_experts"):
            stages.append("gather")
        elif _CONVERSION.match(name):
            stages.append("to_f16")
        elif op == "mul_mat_id":
            stages.append(op)
        elif _EXPERTS.match(name) or _DENSE.match(name) or _PART_OF_PRODUCT.match(name):
            is_down = "glu" in stages or index >= products[-1]
            stages.append("logits" if index < products[0] else "down" if is_down else "gate_up")
        else:
            stages.append("top_k" if index < products[0] else "sum" if index > products[-1] else "glu")
    return stages
