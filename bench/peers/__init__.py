"""Other systems, each at its best. Each is a program that prints a result for each workload."""
