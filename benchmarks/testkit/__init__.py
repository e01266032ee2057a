"""What the tests and the benchmarks share: real servers, brute force, sample data and the trials."""
