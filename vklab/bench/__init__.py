"""Checking and timing. It is handed engines, and names none.

A `Point` (point.py) says what to measure, and an `Engine` (engine.py) prepares a program for it. `Bench` (measure.py)
checks and times that program, and returns a `Row`. `sweep`, `tune`, `profile` and `compare` differ in their points.
"""
