# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv/peers
COMPILERS := .venv/compilers

# `make bench MODELS=folder`, where each model is NAME/{model.onnx,calib/,eval/}.
MODELS ?= sample_models
BENCH_FLAGS ?=

.PHONY: demo test lint bench bench-language bench-scaling check-targets pictures

demo: .venv/installed
	$(BIN)/quantcli calibrate sample_models/lenet/model.onnx --data sample_models/lenet/calib.npz \
		--eval-data sample_models/lenet/eval.npz -o out/lenet.int8.onnx --report out/lenet.html

# The tests start many processes, which are slow without bytecode.
test: .venv/installed
	$(BIN)/python -m compileall -q quantcli
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -n 2 --dist loadfile -q

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed $(PEERS)/installed
	$(BIN)/python -m benchmarks.versus "$(MODELS)" --peer-python $(PEERS)/bin/python $(BENCH_FLAGS)

# `make bench-language MODELS=folder`, which has model/ beside its calib and eval data.
bench-language: .venv/installed
	$(BIN)/python -m benchmarks.language "$(MODELS)" $(BENCH_FLAGS) -- "" "--weight-only --bits 4"

bench-scaling: .venv/installed
	$(BIN)/python -m benchmarks.scaling $(BENCH_FLAGS)

check-targets: .venv/installed $(COMPILERS)/installed
	$(COMPILERS)/bin/python -m benchmarks.compilers $(BIN)/quantcli
	$(BIN)/python -m benchmarks.web "$(MODELS)"

pictures: .venv/installed
	$(BIN)/python -m docs.images.make

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "quantcli needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[dev]'
	@touch $@

# The other quantizers get an environment of their own, with the same onnxruntime.
$(PEERS)/installed: .venv/installed
	test -x $(PEERS)/bin/pip || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --disable-pip-version-check nncf onnx sympy \
		"$$($(BIN)/pip freeze | grep '^onnxruntime==')"
	@touch $@

$(COMPILERS)/installed: requirements/compilers.txt
	test -x $(COMPILERS)/bin/pip || $(PYTHON) -m venv $(COMPILERS)
	$(COMPILERS)/bin/pip install --quiet --disable-pip-version-check -r $<
	@touch $@
