"""Measuring and tuning. The project's own races in tests/benchmarks use these parts too."""
