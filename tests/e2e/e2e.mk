.PHONY: e2e benchmark-operator

# PYTEST_ARGS='-k minilm' runs a part. See tests/e2e/run.sh for using a cluster of your own.
e2e: $(VENV)/.dev  ## Build the images, start a real cluster, install the chart and tune on it
	tests/e2e/run.sh $(BIN)/pytest tests/e2e -v --durations=10 $(PYTEST_ARGS)

benchmark-operator: $(VENV)/.dev  ## Load the operator with 100 and with 1,000 jobs
	tests/e2e/run.sh $(BIN)/python -m benchmarks.operator_scale
