"""The files that runs and sweeps store, and the lease that guards them. docs/formats.md describes the formats."""
