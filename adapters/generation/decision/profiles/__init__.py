"""The built-in profiles, which `benchmarks.profiles` writes."""
