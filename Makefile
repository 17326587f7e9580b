PYTHON ?= python3
BIN := .venv/bin
PROMPT ?= What is the capital of France?

.PHONY: run test lint install stubs

run: install  ## start a local cluster, print one completion, and keep serving
	$(BIN)/clusterctl serve --set routing.disaggregate=always --set placement.share_gpu=false \
		--demo "$$PROMPT" $(ARGS)
export PROMPT

# An end-to-end test has several processes of its own, so those run one at a time.
test: install
	$(BIN)/pytest -q -rs -n 2 --dist loadfile tests
	$(BIN)/pytest -q -rs e2e

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' \
		--config-settings editable_mode=compat
	touch $@

# Stubs refuse a runtime older than their generator, so this is the oldest that Baton supports.
stubs:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.76.0 mypy-protobuf==3.6.0
	PATH="$$PWD/build/protoc/bin:$$PATH" python -m grpc_tools.protoc -I. --python_out=. \
		--grpc_python_out=. --mypy_out=. --mypy_grpc_out=. baton/protocol/v1/*.proto
