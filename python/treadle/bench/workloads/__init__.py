"""One module for each family of workloads. All of them are imported."""
