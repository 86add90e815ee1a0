"""llama.cpp's rules for choosing kernels, under their public names."""

from vklab.llamacpp.rules import BALLOT_RULES, MATVEC_RULES, PROFILES, ROUTER_RULES, find_crossover, rule_losses
from vklab.llamacpp.rules import MatvecRule as MatvecRule

__all__ = ["BALLOT_RULES", "MATVEC_RULES", "PROFILES", "ROUTER_RULES", "find_crossover", "rule_losses"]
