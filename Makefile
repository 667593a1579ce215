PYTHON ?= python3
VENV ?= .venv
RELEASE := $(or $(CARGO_TARGET_DIR),target)/release
PYTHON_SOURCES := benches/pytorch benches/compare_cpu.py benches/strangers.py scripts/gpu-report scripts/gpu_report

.PHONY: build demo dist bench test simulator lint parity nvcc

build: nvcc
	cargo build --release --locked

# Trains on generated faces, into a new folder each time.
demo: build
	@mkdir -p runs
	$(RELEASE)/facekiln train --out "$$(mktemp -d runs/demo-XXXXXX)"

# An archive under target/dist/ that needs no Rust and no CUDA toolkit.
dist: nvcc
	scripts/dist

# Slow, as PyTorch compiles every case. ONLY=lmrn/train picks some cases.
bench: build $(VENV)/installed
	$(VENV)/bin/python benches/compare_cpu.py $(RELEASE)/facekiln --only "$(ONLY)"

test: nvcc simulator
	cargo test --release --locked --workspace

# The names of the real driver, in a folder that cargo never puts on the library path.
# NCCL is a link, so that it is loaded once with the driver and sees its memory.
simulator:
	cargo build --release --locked --package facekiln-simulator
	@mkdir -p target/simulator
	install $(RELEASE)/libfacekiln_simulator.so target/simulator/libcuda.so
	install $(RELEASE)/libfacekiln_simulator.so target/simulator/libcuda.so.1
	ln -sf libcuda.so target/simulator/libnccl.so.2

lint: nvcc $(VENV)/installed
	cargo fmt --all --check
	cargo clippy --release --locked --workspace --all-targets -- --deny warnings
	RUSTDOCFLAGS="--deny warnings" cargo doc --release --locked --no-deps --workspace --lib --examples
	find kernels \( -name '*.cu' -o -name '*.cuh' \) -exec $(VENV)/bin/clang-format --dry-run --Werror {} +
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy $(PYTHON_SOURCES)

# The tests that compare with PyTorch and other Python packages. One downloads timm's ResNet-18.
parity: nvcc $(VENV)/installed
	FACEKILN_PYTHON="$(abspath $(VENV))/bin/python" cargo test --release --locked --workspace --test parity -- --ignored
	FACEKILN_PYTHON="$(abspath $(VENV))/bin/python" cargo test --release --locked --workspace --test eval -- --ignored parity::

nvcc:
	@PYTHON="$(PYTHON)" scripts/install-nvcc >/dev/null

# Compares contents, not dates, so that a fresh clone can use an environment that is kept elsewhere.
$(VENV)/installed: requirements-dev.txt benches/pytorch/requirements.txt
	cat $^ | cmp -s - $@ || { $(PYTHON) -m venv $(VENV) && $(VENV)/bin/pip install --quiet $(addprefix -r ,$^); }
	cat $^ > $@
