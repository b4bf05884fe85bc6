"""gridsight beside its peers. Each module named in `__main__.SUITES` has `run(bench)`, which yields rows."""
