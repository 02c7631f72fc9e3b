.PHONY: bench

BENCHMARKS ?= local commands scale backends checkout environments clearml containers clusters

bench: setup
	set -e; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name; done
