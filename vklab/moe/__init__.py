"""What a MoE layer is, in numpy alone: shapes, weight formats, routing and the float64 reference."""
