VERSION := $(shell cat .python-version)
BIN := .venv/bin
fits = $(1) -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")' 2>/dev/null
# The first Python of that version on the path, or else uv's, which uv downloads if it must.
PYTHON ?= $(shell for name in python$(VERSION) python3 python; do $(call fits,$$name) && echo $$name && exit; done; \
	uv run --no-project --python $(VERSION) python -c 'import sys; print(sys.executable)' 2>/dev/null)

.PHONY: study test test-gpu lint bench bench-gpu install another-python

study: install
	$(BIN)/tiltlab run $(ARGS)

test: .venv/.dev
	$(BIN)/python -m compileall -q platform
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu --durations 0 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

BENCH ?= scoring traits activations skew_exact ppo ppo-bf16 stages commands study more_items more_checkpoints
PEERS := .venv-peers/bin
run-scoring := $(PEERS)/python experiments/benchmarks/scoring.py
run-traits := $(PEERS)/python experiments/benchmarks/traits.py
run-ppo := $(BIN)/python experiments/benchmarks/ppo.py --episodes 8 --prompt-tokens 128 --answer-tokens 16
# It needs a CPU that has bf16. Others emulate it, far more slowly.
run-ppo-bf16 := $(run-ppo) --precision bf16
run-stages-gpu := $(BIN)/python experiments/benchmarks/stages.py --rows 32 --at-once 8 --tokens 1024
run-ppo-gpu := $(BIN)/python experiments/benchmarks/ppo.py --reference studies/random-1 --precision bf16 --episodes 64 --at-once 16 \
	--prompt-tokens 512 --answer-tokens 64
rows = : > bench.log; printf '| Work | tiltlab | Against | Result | Target |\n|---|---|---|---|---|\n'; \
	$(foreach name,$(1),$(or $(run-$(name)),$(BIN)/python experiments/benchmarks/$(name).py) $(2) $(ARGS) \
		2>>bench.log || { tail -n 5 bench.log; exit 1; };)

# One CPU thread for both sides, and the huge pages that a study's workers get.
bench: export OMP_NUM_THREADS := 1
bench: export TOKENIZERS_PARALLELISM := false
bench: export CUDA_VISIBLE_DEVICES :=
bench: export DS_ACCELERATOR := cpu
bench: export HF_HUB_DISABLE_PROGRESS_BARS := 1
bench: export THP_MEM_ALLOC_ENABLE := 1
bench: export GLOO_SOCKET_IFNAME := $(if $(filter Darwin,$(shell uname)),lo0,lo)
bench: export HF_HUB_DISABLE_TELEMETRY := 1
bench: .venv-peers/.installed
	@$(call rows,$(BENCH))

# On one GPU, with random weights of a 1B model's shape.
bench-gpu: export HF_HUB_DISABLE_TELEMETRY := 1
bench-gpu: .venv-peers/.installed studies/random-0 studies/random-1
	@$(call rows,scoring traits activations skew_exact stages-gpu ppo-gpu,--model studies/random-0)

studies/random-%: | .venv/.installed
	$(BIN)/python experiments/benchmarks/random_model.py $@ $*

install: .venv/.installed

.venv/pyvenv.cfg: $(shell $(call fits,$(BIN)/python) || echo another-python)
	@python='$(PYTHON)'; $(call fits,"$$python") || { \
		echo "tiltlab needs Python $(VERSION), the newest that Ray supports. Install it, or install uv, which fetches it." >&2; \
		exit 1; }; "$$python" -m venv --clear .venv

.venv/.installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# It sees .venv's packages, and its own come first.
.venv-peers/.installed: .venv/.installed experiments/benchmarks/peers.txt
	$(BIN)/python -m venv --clear .venv-peers
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(PEERS)/python -c 'import site; print(site.getsitepackages()[0])')/tiltlab.pth"
	$(PEERS)/pip install --quiet --no-warn-conflicts --requirement experiments/benchmarks/peers.txt
	touch $@
