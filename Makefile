PYTHON ?= python3

.PHONY: demo test docs bench

demo test docs bench:
	$(PYTHON) tasks.py $@ $(ARGS)
