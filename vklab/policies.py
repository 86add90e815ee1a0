"""llama.cpp's rules for choosing kernels, under their public names."""

from vklab.llamacpp.rules import BALLOT_RULES, MATVEC_RULES, PROFILES, ROUTER_RULES, find_crossover, rule_losses

__all__ = ["BALLOT_RULES", "MATVEC_RULES", "PROFILES", "ROUTER_RULES", "find_crossover", "rule_losses"]
