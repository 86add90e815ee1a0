"""Checking and timing: points, sweeps, tuning, the peers, and files of results."""
