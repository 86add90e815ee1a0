from vklab.gpu.pipeline import machine_code_of as machine_code
from vklab.gpu.pipeline import resources
from vklab.gpu.pipeline import statistics_of as statistics

__all__ = ["machine_code", "resources", "statistics"]
