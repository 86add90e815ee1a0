"""One thing to measure, and the columns that name it in a table of results."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any

import numpy as np

from vklab.arguments import check_bool, check_choice, check_int
from vklab.kernels.lanes import SUBGROUP_SIZES
from vklab.kernels.plan import Policy, check_spec, describe_tunables
from vklab.moe.presets import PRESETS
from vklab.moe.routing import Routing, check_routing
from vklab.moe.spec import MAX_TOKENS, MoESpec
from vklab.moe.weights import LayerWeights

OPS = ("layer", "topk_moe", "mul_mat_id")
SPEC_FIELDS = tuple(entry.name for entry in fields(MoESpec))
SHAPE_COLUMNS = ("experts", "top_k", "d_model", "d_ff")
# The settings that get a column only where they are swept or differ from these defaults.
FURTHER_SETTINGS: dict[str, Any] = {
    **{each.name: "" if each.default is None else each.default for each in fields(MoESpec)[5:-1]},
    "seed": 0,
    "shared_input": True,
    "trace": "",
}


@dataclass(frozen=True, eq=False)
class Point:
    """A layer or one of its ops, at one batch size, on one engine.

    Attributes:
        engine: An `Engine`, or its name.
        op: "layer" is the whole layer. "mul_mat_id" is one product with the gate's shape, [d_ff, d_model].
        shared_input: For "mul_mat_id": a token's slots share one input, as for gate and up, but not for down.
        weights: A real layer's, in place of random ones. Its own router then decides the routing.
        labels: Columns to add to its row, or to replace there.
    """

    spec: MoESpec
    tokens: int = 1
    routing: Routing = "uniform"
    engine: Any = "vklab"
    op: str = "layer"
    policy: Policy = field(default_factory=Policy)
    seed: int = 0
    shared_input: bool = True
    weights: LayerWeights | None = field(default=None, repr=False)
    labels: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "routing", check_routing(check_spec(self.spec), self.routing))
        object.__setattr__(self, "tokens", check_int("tokens", self.tokens, 1, MAX_TOKENS))
        check_int("seed", self.seed, 0, 2**63)
        check_bool("shared_input", self.shared_input)
        check_choice("op", self.op, OPS)
        if self.weights and self.weights.spec.has_gate != self.spec.has_gate:
            raise ValueError(f"activation {self.spec.activation!r} does not suit this layer: only relu2 has no gate")
        if self.policy.subgroup_size is not None:
            check_choice("subgroup_size", self.policy.subgroup_size, SUBGROUP_SIZES)

    @property
    def engine_name(self) -> str:
        return getattr(self.engine, "name", self.engine)

    def columns(self) -> dict[str, Any]:
        spec, replayed = self.spec, not isinstance(self.routing, str)
        settings = vars(spec) | vars(self) | {"trace": trace_id(self.routing)}
        further = {name: setting_value(name, settings[name]) for name in FURTHER_SETTINGS}
        return {
            "model": modified(spec.name) if differs(spec, PRESETS.get(spec.name, spec)) else spec.name,
            "weights": "/".join(dict.fromkeys(spec.formats)) if self.op == "layer" else spec.weights,
            **{name: getattr(spec, name) for name in SHAPE_COLUMNS},
            "tokens": self.tokens,
            "routing": "own router" if self.weights else "recorded" if replayed else self.routing,
            "op": self.op,
            "engine": self.engine_name,
            **{name: value for name, value in further.items() if value != FURTHER_SETTINGS[name]},
            **self.labels,
        }

    def asked(self) -> dict[str, Any]:
        """The kernels that were asked for. They go into the row if planning fails."""
        policy = self.policy
        tunables = "; ".join(f"{stage}: {describe_tunables(each)}" for stage, each in policy.tunables.items())
        names = {"variant": policy.variant and policy.variant.name, "router": policy.router and policy.router.name}
        asked = {**names, "subgroup_size": policy.subgroup_size, "tunables": tunables}
        return asked | ({} if policy.fuse_glu else {"fuse_glu": False})


def setting_value(name: str, value: Any) -> Any:
    """In the type of its column. A value of the wrong kind is left for the spec to refuse."""
    kind = type(FURTHER_SETTINGS[name])
    return "" if value is None else kind(value) if kind is str or isinstance(value, Real | np.bool_) else value


def trace_id(routing: Any) -> str:
    """Tells recorded routings apart. Empty for a pattern."""
    return (
        ""
        if isinstance(routing, str)
        else "t" + hashlib.sha256(repr(np.asarray(routing).tolist()).encode()).hexdigest()[:8]
    )


def differs(spec: MoESpec, model: MoESpec) -> bool:
    """Whether it is another model. Another weight format is not."""
    return replace(spec, weights="f32", up_weights=None, down_weights=None) != replace(
        model, weights="f32", up_weights=None, down_weights=None, name=spec.name
    )


def modified(name: str) -> str:
    return name if name == MoESpec.name else f"{name} (modified)"
