.PHONY: e2e e2e-upgrade benchmark-operator benchmark-fleet

RELEASE := 7952718

# PYTEST_ARGS='-k minilm' runs a part. See tests/e2e/run.sh for using a cluster of your own.
e2e: $(VENV)/.dev  ## Build the images, start a real cluster, install the chart and tune on it
	tests/e2e/run.sh $(BIN)/pytest tests/e2e -v --durations=10 $(PYTEST_ARGS)

e2e-upgrade: export E2E_RELEASED := $(abspath $(VENV))/release-$(RELEASE)
e2e-upgrade: $(VENV)/.dev  ## Install the last release from git's history, and upgrade it under running jobs
	tests/e2e/run.sh
	tests/upgrade/released.sh $(RELEASE) $(E2E_RELEASED)
	tests/e2e/run.sh $(BIN)/pytest tests/upgrade -v $(PYTEST_ARGS)

benchmark-fleet: $(VENV)/.dev  ## Restart the operator under 10,000 finished jobs and their Engines
	tests/e2e/run.sh $(BIN)/python -m benchmarks.fleet_scale

benchmark-operator: $(VENV)/.dev  ## Load the operator with 100 and with 1,000 jobs
	tests/e2e/run.sh $(BIN)/python -m benchmarks.operator_scale
