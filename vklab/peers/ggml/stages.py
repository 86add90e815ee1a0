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
    """For the dispatches of one layer, in the terms of vklab's own stages."""
    if op == "topk_moe":
        return ["top_k"] * len(names)
    products, seen, stages = sum(bool(_EXPERTS.match(name)) for name in names), 0, []
    for name in names:
        seen += bool(_EXPERTS.match(name))
        if name.startswith("count_experts"):
            stages.append("gather")
        elif _CONVERSION.match(name):
            stages.append("to_f16")
        elif op == "mul_mat_id":
            stages.append(op)
        elif _EXPERTS.match(name) or _DENSE.match(name) or _PART_OF_PRODUCT.match(name):
            stages.append("logits" if not seen else "down" if seen == products else "gate_up")
        else:
            stages.append("top_k" if not seen else "sum" if seen == products else "glu")
    return stages
