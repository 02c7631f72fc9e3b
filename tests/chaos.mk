.PHONY: chaos

chaos: setup
	$(BIN)/python -m tests.chaos.storm $(or $(KILLS),1000) $(or $(SEED),0)
