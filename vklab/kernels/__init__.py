"""The MoE kernels: their declarations, the plan that picks among them, the ops and the layer."""
