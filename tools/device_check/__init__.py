"""Run the lessons, the tests and the benchmark on this device, and write one report."""
