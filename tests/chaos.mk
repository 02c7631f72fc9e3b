.PHONY: chaos

chaos: setup
	$(BIN)/python -m tests.chaos.long_run --kills $(or $(KILLS),1000) --cuts $(or $(CUTS),200) --seed $(or $(SEED),0)
