"""One thing to measure, and the columns that name it in a table of results."""

import hashlib
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any

import numpy as np

from vklab.arguments import check_bool, check_choice, check_int
from vklab.bench.ops import OPS
from vklab.bench.sizes import NARROW, STAND_INS
from vklab.kernels.lanes import SUBGROUP_SIZES
from vklab.kernels.plan import Policy, check_spec, describe_tunables
from vklab.moe.presets import PRESETS
from vklab.moe.routing import Routing, check_routing
from vklab.moe.spec import MAX_TOKENS, MoESpec
from vklab.moe.weights import LayerWeights
from vklab.results.row import Row
from vklab.results.table import FURTHER_SETTINGS, SHAPE_COLUMNS

SPEC_FIELDS = tuple(each.name for each in fields(MoESpec))


@dataclass(frozen=True, eq=False)
class Point:
    """A layer or one of its ops, at one batch size, on one engine.

    Attributes:
        engine: An `Engine`, or its name.
        op: A name in `OPS`.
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
        check_spec(self.spec)
        check_routing_size(self.routing)
        object.__setattr__(self, "routing", check_routing(self.spec, self.routing))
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
        """Those that say what is measured."""
        spec = self.spec
        columns = {
            "model": model_name(spec),
            "weights": "/".join(dict.fromkeys(spec.formats)) if OPS[self.op].is_layer else spec.weights,
            **{name: getattr(spec, name) for name in SHAPE_COLUMNS},
            "tokens": self.tokens,
            "routing": "own router" if self.weights else routing_name(self.routing),
            "op": self.op,
            "engine": self.engine_name,
        }
        settings = vars(spec) | {"seed": self.seed, "shared_input": self.shared_input, "trace": trace_id(self.routing)}
        for name, default in FURTHER_SETTINGS.items():
            value = setting_value(name, settings[name])
            if value != default:
                columns[name] = value
        return columns | dict(self.labels)

    def row(self) -> Row:
        """Its columns, and the kernels that were asked for. What really runs replaces those."""
        policy = self.policy
        asked = Row(
            variant=policy.variant.name if policy.variant else "",
            router=policy.router.name if policy.router else "",
            subgroup_size=policy.subgroup_size,
            fuse_glu=None if policy.fuse_glu else False,
            tunables=describe_stages(policy.tunables),
        )
        return asked.with_columns(self.columns())


def check_routing_size(routing: Any) -> None:
    """Refuse too long a recording by its length alone, before it is converted, sorted or hashed."""
    if isinstance(routing, str) or getattr(routing, "ndim", 1) == 0:
        return
    if isinstance(routing, Sized) and len(routing) > MAX_TOKENS:
        raise ValueError(f"routing has {len(routing):,} tokens, and the limit is {MAX_TOKENS:,}")


def routing_name(routing: Any) -> str:
    return routing if isinstance(routing, str) else "recorded"


def trace_id(routing: Routing) -> str:
    """Tells recorded routings apart. Empty for a pattern."""
    if isinstance(routing, str):
        return ""
    return "t" + hashlib.sha256(repr(routing.tolist()).encode()).hexdigest()[:8]


def describe_stages(tunables: Mapping[str, Mapping[str, Any]]) -> str:
    """Each stage's tunables, for a row's `tunables` column."""
    return "; ".join(f"{stage}: {describe_tunables(values)}" for stage, values in tunables.items())


def setting_value(name: str, value: Any) -> Any:
    """One of FURTHER_SETTINGS in the type of its column. A value of the wrong kind is left for the spec to refuse."""
    if value is None:
        return ""
    kind = type(FURTHER_SETTINGS[name])
    if kind is str or isinstance(value, Real | np.bool_):
        return kind(value)
    return value


def model_name(spec: MoESpec) -> str:
    """The spec's name, unless it is that of a built-in model which the spec no longer is."""
    original = NARROW if spec.name == NARROW.name else PRESETS.get(spec.name)
    if original and differs(spec, original):
        return modified(spec.name)
    return spec.name


def differs(spec: MoESpec, model: MoESpec) -> bool:
    """Whether it is another model. Another weight format or name is not."""
    ignored: dict[str, Any] = {"weights": "f32", "up_weights": None, "down_weights": None, "name": ""}
    return replace(spec, **ignored) != replace(model, **ignored)


def modified(name: str) -> str:
    """What to call a model after a change. A stand-in's name describes only its shape, so that name is dropped."""
    if name == MoESpec.name or name in STAND_INS:
        return MoESpec.name
    return f"{name} (modified)"
