"""The services under access control, faults, crowds and bad input. benchmarks/ has the full runs."""
