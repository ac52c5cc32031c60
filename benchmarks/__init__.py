"""Run them with `make bench`. docs/performance.md holds the current figures."""
