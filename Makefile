MODEL ?= HuggingFaceTB/SmolVLM-256M-Instruct
PORT ?= 8000
ARGS ?=
# Which of the engines `make test-engines` runs, and the Python whose vLLM `make test-gpu` uses.
ENGINES ?= 0.32 0.32-v2 0.36
GPU_PYTHON ?= python3

SETUP := pyproject.toml scripts/make-env.sh $(wildcard requirements/*)
READY := .venv/engine.env
RUN := env $$(cat $(READY)) PATH="$(CURDIR)/.venv/bin:$$PATH"
SERVING := tests/serving tests/models

.PHONY: install demo serve lint test test-all test-engines test-gpu sanitize-gpu test-deploy soak \
	bench-kernel bench-serving bench-breadth

install: $(READY)

$(READY): $(SETUP)
	scripts/make-env.sh .venv

.venv-%/engine.env: $(SETUP)
	scripts/make-env.sh .venv-$* $*

demo: $(READY)
	$(RUN) python -m demo

serve: $(READY)
	exec $(RUN) vllm serve "$(MODEL)" --plugin tofu --host 127.0.0.1 --port $(PORT) \
		--enforce-eager --dtype bfloat16 $(value ARGS)

lint: $(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test: lint
	$(RUN) pytest -m "not slow"

test-all: lint test-deploy
	$(RUN) pytest --ignore tests/deploy

test-engines: $(ENGINES:%=.venv-%/engine.env)
	$(foreach engine,$(ENGINES),.venv-$(engine)/bin/pytest -m "not slow" $(SERVING) &&) true
	.venv-$(firstword $(ENGINES))/bin/pytest tests/test_contract.py

test-gpu:
	$(GPU_PYTHON) -m pip install --quiet --editable . pytest pytest-timeout num2words
	$(GPU_PYTHON) -m pytest -m "not slow" tests/kernels $(SERVING)

# Without torch's allocator, a read past a tensor's end is one past an allocation's.
sanitize-gpu:
	for tool in memcheck racecheck synccheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(GPU_PYTHON) -m benchmarks.kernel.gpu --check-only || exit 1; \
	done

test-deploy: $(READY)
	scripts/test-deploy.sh

soak: $(READY)
	$(RUN) pytest -s tests/soak

bench-kernel: $(READY)
	$(RUN) python -m benchmarks.kernel.cpu

bench-serving: $(READY)
	$(RUN) python -m benchmarks.serving $(value ARGS)

bench-breadth: $(READY)
	$(RUN) python -m benchmarks.serving.breadth $(value ARGS)
