"""Mat-vec kernels: each slot reads its expert's weights for itself."""

from collections.abc import Mapping, Sequence

from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import ProductJob, Scratch
from vklab.kernels.layout import ceil_div, padded
from vklab.kernels.planes import product_step
from vklab.kernels.product import Launch, Pace, Product, Tunables, require
from vklab.kernels.variant import Kernel, ProductVariant
from vklab.moe.formats import FORMATS

_PACE = Pace(26e3, 36e3)


class Naive(ProductVariant):
    name, main_file = "naive", "matvec/naive.comp"
    technique = "An invocation for each output walks its row of the repacked weights alone."
    tunables: Mapping[str, tuple[int, ...]] = {"workgroup": (32, 64, 128, 256)}

    def defaults(self, product: Product) -> Tunables:
        return {"workgroup": 64}

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        product.require_room(workgroup := product.lanes.workgroup(tunables["workgroup"]))
        return Launch(ceil_div(product.slots * padded(product.rows), workgroup), {"WORKGROUP": workgroup})

    def steps(self, kernel: Kernel, job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        return [product_step(Shader(self.main_file), kernel.launch.grid, kernel, job, {})]


class MatVec(Naive):
    name, main_file = "matvec", "matvec/subgroup.comp"
    technique = "mul_mat_vec_id: a subgroup shares two rows, with 16-byte loads and one reduction."
    is_contender = True

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        constants = product.lanes.constants(tunables["workgroup"])
        product.require_room(constants["WORKGROUP"])
        subgroups = constants["WORKGROUP"] // product.lanes.size
        return Launch(ceil_div(product.slots * padded(product.rows) // 2, subgroups), constants)

    def cost_us(self, products: Sequence[Product]) -> float:
        """On a GPU, it takes two more dispatches than the fused one."""
        return 4.4 + sum(_PACE.time_us(product, product.slots) for product in products)

    def benefit(self, product: Product) -> str:
        return "a mat-vec is quickest to compile" if product.capabilities.on_cpu else "a mat-vec has the least overhead"


class FusedMatVec(MatVec):
    name, main_file = "matvec_fused", "matvec/strip.comp"
    technique = "A mat-vec with all loads in flight at once, that also does the top-k and the weighted sum."
    tunables = {
        "workgroup": (32, 64, 128, 192, 256, 384, 512, 768, 1024),
        "row_pairs": (1, 2, 4, 8),
        "in_flight": (1, 2, 3, 4, 6, 8),
    }
    sums_slots = True

    @staticmethod
    def _vectors(product: Product) -> int:
        return product.tokens if product.sums_slots else product.slots

    def defaults(self, product: Product) -> Tunables:
        """As many invocations as the device holds at once: their number is what keeps loads in flight."""
        limits = product.capabilities
        if limits.on_cpu:
            return {"workgroup": 32, "row_pairs": 8, "in_flight": 1}
        per_unit = self._vectors(product) * product.strips * 2 / limits.compute_units
        # A 4-bit cell is one small load, so two are kept in flight where the row divides evenly among them.
        steps = product.steps * (product.top_k if product.sums_slots else 1)
        two = FORMATS[product.format].code_bits <= 4 and steps % 16 == 0
        if product.sums_slots:
            wide = per_unit <= (3 if two else 4)
            choice = 512 if wide else 256, 4 if two or per_unit <= 12 else 8, 1 + (per_unit <= 2 or (two and not wide))
        elif per_unit <= 6:
            choice = 256, 4, 1
        elif two and (per_unit <= 16 or steps >= 64):
            choice = 256 if per_unit <= 12 or (steps >= 64 and per_unit <= 32) else 128, 8, 2
        else:
            choice = 128, 4 if per_unit <= 12 else 8, 1
        in_flight = choice[2] if product.registers >= 128 else 1
        return {"workgroup": min(choice[0], product.largest_workgroup), "row_pairs": choice[1], "in_flight": in_flight}

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        constants = product.lanes.constants(tunables["workgroup"])
        workgroup, row_pairs = constants["WORKGROUP"], tunables["row_pairs"]
        product.require_room(workgroup, 16 * workgroup + 16)
        require(
            workgroup % max(4 * row_pairs, product.lanes.workgroup(1)) == 0,
            f"a workgroup of {workgroup} does not divide into whole subgroups, and into groups of {4 * row_pairs}",
        )
        constants |= {"ROW_PAIRS": row_pairs, "IN_FLIGHT": tunables["in_flight"]}
        # With one small cell in flight, the registers that pinning takes would cost more subgroups than it is worth.
        has_loads = tunables["in_flight"] > 1 or FORMATS[product.format].code_bits > 4
        constants["PINS_LOADS"] = has_loads and product.capabilities.sinks_loads
        return Launch(self._vectors(product) * product.strips * 8 // row_pairs, constants)

    def objection(self, product: Product) -> str:
        return "on a CPU, its barriers cost more than the dispatches that it saves" * product.capabilities.on_cpu

    def cost_us(self, products: Sequence[Product]) -> float:
        return sum(_PACE.time_us(product, product.slots) for product in products)

    def routing_stage(self, product: Product) -> str:
        return "gate_up"

    def steps(self, kernel: Kernel, job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        if kernel.product.sums_slots:
            return [product_step(Shader("matvec/strip_sum.comp"), kernel.launch.grid, kernel, job, job.residual)]
        shader = Shader(self.main_file, (("ROUTE", bool(job.routing)),))
        return [product_step(shader, kernel.launch.grid, kernel, job, job.routing.top_k_glsl() if job.routing else {})]
