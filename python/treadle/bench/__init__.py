"""`python -m treadle bench`. Each module of `workloads` adds its own with `frame.workload`; see docs/benchmarks.md."""
