"""Mat-vec kernels: each slot reads its expert's weights for itself."""

from dataclasses import dataclass, replace

from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import ProductJob, Scratch
from vklab.kernels.layout import ceil_div, padded
from vklab.kernels.planes import product_step
from vklab.kernels.product import Launch, Pace, Product, require
from vklab.kernels.variant import Kernel, ProductVariant

_INVOCATIONS_PER_UNIT = 1024  # an H100's compute unit holds this many of the fused mat-vec's, at 64 registers each


@dataclass(frozen=True)
class MatVecChoices:
    workgroup: int


class Naive(ProductVariant):
    name = "naive"
    technique = "An invocation for each output walks its row of the repacked weights alone."
    main_file = "matvec/naive.comp"
    tunables = {"workgroup": (32, 64, 128, 256)}

    def defaults(self, product: Product) -> MatVecChoices:
        return MatVecChoices(workgroup=64)

    def launch(self, product: Product, choices: MatVecChoices) -> Launch:
        workgroup = product.lanes.workgroup(choices.workgroup)
        outputs = product.slots * padded(product.rows)
        return Launch(Shader(self.main_file), ceil_div(outputs, workgroup), {"WORKGROUP": workgroup})


class MatVec(ProductVariant):
    name = "matvec"
    technique = "mul_mat_vec_id: a subgroup shares two rows, with 16-byte loads and one reduction."
    main_file = "matvec/subgroup.comp"
    tunables = {"workgroup": (32, 64, 128, 256)}
    # The overhead is that of the two dispatches which the fused mat-vec saves.
    pace = Pace(bytes_per_us=26e3, dequantized_weights_per_us=35.5e3, overhead_us=4.4)

    def defaults(self, product: Product) -> MatVecChoices:
        return MatVecChoices(workgroup=64)

    def launch(self, product: Product, choices: MatVecChoices) -> Launch:
        constants = product.lanes.constants(choices.workgroup)
        subgroups = constants["WORKGROUP"] // product.lanes.size
        row_pairs = product.slots * padded(product.rows) // 2
        return Launch(Shader(self.main_file), ceil_div(row_pairs, subgroups), constants)


@dataclass(frozen=True, kw_only=True)
class FusedChoices:
    workgroup: int
    row_pairs: int  # how many of a strip's eight pairs of rows a workgroup takes
    in_flight: int = 1  # the cells that an invocation loads before it uses any


class FusedMatVec(ProductVariant):
    name = "matvec_fused"
    technique = "A mat-vec with all loads in flight at once, that also does the top-k and the weighted sum."
    main_file = "matvec/strip.comp"
    tunables = {
        "workgroup": (32, 64, 128, 192, 256, 384, 512, 768, 1024),
        "row_pairs": (1, 2, 4, 8),
        "in_flight": (1, 2, 3, 4, 6, 8),
    }
    fuses_routing_and_sum = True
    pace = Pace(bytes_per_us=26e3, dequantized_weights_per_us=35.5e3)

    def objection(self, product: Product) -> str:
        if product.capabilities.on_cpu:
            return "on a CPU, its barriers cost more than the dispatches that it saves"
        return ""

    def defaults(self, product: Product) -> FusedChoices:
        """Start as many invocations as the device holds at once, since their number keeps loads in flight.

        So the less work a compute unit gets, the larger the workgroups and the fewer their rows. Fitted on an H100.
        """
        if product.capabilities.on_cpu:
            return FusedChoices(workgroup=32, row_pairs=8)
        choices = _choices_for_sum(product) if product.sums_slots else _choices_for_slots(product)
        if product.registers < 128:  # a second cell would be spilled
            choices = replace(choices, in_flight=1)
        return replace(choices, workgroup=min(choices.workgroup, product.largest_workgroup))

    def launch(self, product: Product, choices: FusedChoices) -> Launch:
        workgroup = product.lanes.workgroup(choices.workgroup)
        cells = 4 * choices.row_pairs  # of one step
        require(
            workgroup % product.lanes.workgroup(cells) == 0,
            f"a workgroup of {workgroup} does not divide into whole subgroups, and into groups of {cells}",
        )
        # With one small cell in flight, the registers that pinning takes would cost more subgroups than it is worth.
        has_loads_to_pin = choices.in_flight > 1 or product.code_bits > 4
        constants = {
            **product.lanes.constants(workgroup),
            "ROW_PAIRS": choices.row_pairs,
            "IN_FLIGHT": choices.in_flight,
            "TOP_K": product.top_k,
            "PINS_LOADS": has_loads_to_pin and product.capabilities.sinks_loads,
        }
        shader = Shader("matvec/strip_sum.comp") if product.sums_slots else Shader(self.main_file, (("ROUTE", True),))
        return Launch(shader, _output_strips(product) * 8 // choices.row_pairs, constants)

    def steps(self, kernel: Kernel, job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        if kernel.product.sums_slots:
            return [product_step(kernel.product, kernel.launch, job, job.summing)]
        if job.routing:
            with_routers = replace(kernel.launch, grid=kernel.launch.grid + kernel.product.tokens)
            step = product_step(kernel.product, with_routers, job, job.routing.top_k_glsl())
            return [replace(step, needs_descriptors=job.routing.needs_descriptors)]
        on_given_ids = replace(kernel.launch, shader=Shader(self.main_file, (("ROUTE", False),)))
        return [product_step(kernel.product, on_given_ids, job)]


def _output_strips(product: Product) -> int:
    outputs = product.tokens if product.sums_slots else product.slots
    return outputs * product.strips


def _half_strips_per_unit(product: Product) -> float:
    return 2 * _output_strips(product) / product.capabilities.compute_units


def _wants_two_cells(product: Product, steps: int) -> bool:
    """A 4-bit cell is one small load, so two are kept in flight where the row divides evenly among them."""
    return product.code_bits <= 4 and steps % 16 == 0


def _choices_for_slots(product: Product) -> FusedChoices:
    """Gate and up, or a lone mul_mat_id: an output for each slot."""
    load = _half_strips_per_unit(product)
    is_long_row = product.steps >= 64
    wants_two_cells = _wants_two_cells(product, product.steps)
    if load <= 6:
        return FusedChoices(workgroup=256, row_pairs=4, in_flight=2 if wants_two_cells else 1)
    if wants_two_cells and is_long_row:
        return FusedChoices(workgroup=256 if load <= 32 else 128, row_pairs=8, in_flight=2)
    if wants_two_cells:  # the largest workgroups that all run at once, since a second wave would be nearly empty
        workgroups_per_unit = load / 2  # each takes a whole strip
        for workgroup in (256, 128, 64):
            if workgroup * workgroups_per_unit <= _INVOCATIONS_PER_UNIT:
                return FusedChoices(workgroup=workgroup, row_pairs=8, in_flight=2)
    has_room = load <= (24 if product.steps > 32 else 8)
    return FusedChoices(workgroup=128, row_pairs=4 if has_room else 8)


def _choices_for_sum(product: Product) -> FusedChoices:
    """Down: a token's slots make one long row, so there are fewer outputs and each takes a larger workgroup."""
    load = _half_strips_per_unit(product)
    steps = product.steps * product.top_k
    if load <= 2:
        return FusedChoices(workgroup=256, row_pairs=2, in_flight=2)
    if _wants_two_cells(product, steps):
        if load <= 3:
            return FusedChoices(workgroup=512, row_pairs=4)
        return FusedChoices(workgroup=256, row_pairs=4 if load <= 4 else 8, in_flight=2)
    if load <= 6 and steps >= 128:
        return FusedChoices(workgroup=512, row_pairs=2)
    if load <= 4:
        return FusedChoices(workgroup=512, row_pairs=4)
    return FusedChoices(workgroup=256, row_pairs=4 if load <= 12 else 8)
