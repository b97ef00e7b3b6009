PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINS := --constraint constraints.txt
# For `trainjobs demo` or pytest, as in: make test ARGS="-k local"
ARGS ?=
DEBIAN :=
KUBERNETES := .tools/kubernetes/installed .tools/triton/installed
SAGEMAKER := .tools/sagemaker/.installed .tools/triton/installed
SLURM := .tools/slurm/installed
MLFLOW := .tools/mlflow/installed
COMPOSE := .tools/compose/bin/docker-compose
PAGES := .tools/pages
OLDEST_RAY := .tools/oldest-ray
SUITES := test-airflow test-browser test-kubernetes test-ray test-sagemaker test-slow test-slurm test-upgrade

.PHONY: demo docs bench lint constraints tools debian-packages bytecode test test-fast test-labs test-all $(SUITES)
.PHONY: test-pages test-oldest-ray quicker-start programs

demo: $(VENV)/.has-demo
	$(BIN)/trainjobs demo $(ARGS)

# Needs only Python, make and pip. In file order, so that the longest files start first.
test: $(VENV)/.has-test-quick bytecode
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m quick $(ARGS)

test-fast: $(VENV)/.has-test-quick
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not service" $(ARGS)

# Each installs what its own suite needs. tests/harness/suites.py says which tests those are.
test-airflow test-browser test-kubernetes test-ray test-sagemaker test-slurm test-upgrade: DEBIAN += postgresql
test-browser: DEBIAN += chromium
test-kubernetes: DEBIAN += redis-server openmpi-bin
test-slow: DEBIAN += dataset-fashion-mnist
test-kubernetes test-upgrade: $(KUBERNETES)
test-sagemaker test-upgrade: $(SAGEMAKER)
test-ray: $(COMPOSE)
test-slurm: $(SLURM)
test-airflow test-slow: $(MLFLOW)
$(SUITES): test-%: $(VENV)/.has-test bytecode
	$(install_debian_packages)
	$(BIN)/pytest -m $* $(ARGS)

# The pages' own logic, with no browser.
test-pages: $(PAGES)/bin/biome
	$(PAGES)/bin/node --test "tests/pages/*.test.mjs"

# Only the lab's nodes run the old Ray, as only a user's cluster would. Its Serve cannot avoid GPU nodes.
test-oldest-ray: $(VENV)/.has-test $(OLDEST_RAY)/installed bytecode
	TEST_RAY_ENVIRONMENT=$(OLDEST_RAY) $(BIN)/pytest -m ray -k "not keeps_off_gpu_nodes" \
		tests/contract tests/integration/ray/test_serving.py $(ARGS)

# All that `make test` leaves out.
test-labs: tools bytecode
	$(BIN)/pytest --numprocesses 3 --dist loadgroup -m "not quick" $(ARGS)

test-all: tools bytecode
	$(BIN)/pytest --numprocesses 3 --dist loadgroup $(ARGS)

tools: $(VENV)/.has-test programs $(SAGEMAKER) $(MLFLOW)

# Those that need no Python. One at a time, since two micromambas or two apts would wait on one lock.
programs:
	@$(MAKE) --silent --jobs 1 debian-packages $(COMPOSE) $(PAGES)/bin/biome $(SLURM) .tools/kubernetes/installed

# With PYTHONDONTWRITEBYTECODE set, each of the tests' many processes would compile the source again.
bytecode: | $(VENV)/.has-torch
	$(BIN)/python -m compileall -q airflow_trainjobs tests benchmarks

# For CI, as that file explains. Benchmarks need an environment without it.
# Python 3.11's own pip takes seconds to read what is installed, in each job that has requirements.
quicker-start: $(VENV)/.has-torch
	$(BIN)/python -m pip install --quiet pip==25.3
	cd $(VENV)/lib/python*/site-packages && cp $(CURDIR)/tests/harness/quicker_start.py . \
		&& echo "import quicker_start" > quicker_start.pth

# Rows and sizes, as in: make bench ARGS="kubernetes=100 ray --seconds 20"
bench: DEBIAN += postgresql
bench: $(VENV)/.has-test $(KUBERNETES) $(SAGEMAKER) $(SLURM)
	$(install_debian_packages)
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.has-test $(PAGES)/bin/biome
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PAGES)/bin/biome ci

# Builds the manual into site/. A broken link or anchor fails it.
docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

# Pins what is installed now.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable --exclude uv | sed 's/+cpu$$//' > constraints.txt

# pip installs torch, because it takes the CPU build wherever its settings offer one.
$(VENV)/.has-torch: constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "This needs Python 3.11 or later: set PYTHON=.")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PINS) torch uv
	touch $@

# uv is much quicker, but does not read pip's settings, such as a mirror.
$(VENV)/.has-demo $(VENV)/.has-docs $(VENV)/.has-test $(VENV)/.has-test-quick: \
		$(VENV)/.has-%: $(VENV)/.has-torch pyproject.toml
	$(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(BIN)/python $(PINS) --editable ".[$*]" \
		|| $(BIN)/python -m pip install --quiet $(PINS) --editable ".[$*]"
	$(if $(findstring test,$*),$(BIN)/python -m pip install --quiet --no-deps --editable tests/tiny_backend)
	touch $@

# What the labs need and PyPI does not have. Root installs those of DEBIAN that are missing; others get the command.
FOUND_postgresql = $(wildcard /usr/lib/postgresql/*/bin/postgres)$(shell command -v postgres)
FOUND_redis-server = $(shell command -v redis-server)
FOUND_openmpi-bin = $(shell command -v mpirun)
FOUND_chromium = $(shell command -v chromium)
FOUND_dataset-fashion-mnist = $(wildcard /usr/share/datasets/fashion-mnist/*)
MISSING = $(strip $(foreach package,$(sort $(DEBIAN)),$(if $(FOUND_$(package)),,$(package))))

define install_debian_packages
@[ -z "$(MISSING)" ] && exit; \
[ "$$(id -u)" = 0 ] || { echo "This needs: sudo apt-get install $(MISSING)"; exit 1; }; \
apt-get update -q && DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $(MISSING)
endef

debian-packages: DEBIAN += postgresql redis-server openmpi-bin chromium dataset-fashion-mnist
debian-packages:
	$(install_debian_packages)

define need_micromamba
@command -v micromamba >/dev/null || { echo "This needs micromamba on PATH. Get it as" \
	"https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html says."; exit 1; }
endef

# For CI. It is built with profile-guided optimisation, which the Python on PATH may not be.
.tools/python/bin/python:
	$(need_micromamba)
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/python --channel conda-forge python=3.11
	$@ -m compileall -q -x lib2to3 .tools/python/lib/python3.11

# A real control plane, and the sandbox that its pods run in.
.tools/kubernetes/installed:
	$(need_micromamba)
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge \
		kubernetes-server=1.34 kubernetes-client=1.34 etcd bubblewrap
	touch $@

# AWS's training toolkit, which runs the SageMaker lab's jobs. The environment has the rest of what it imports.
SAGEMAKER_TOOLKIT = sagemaker-training==5.1.4 sagemaker-pytorch-training==3.0.0 retrying==1.4.2 inotify_simple==1.2.1 \
	paramiko==5.1.0 pynacl==1.6.2 bcrypt==5.1.0 invoke==3.0.3

.tools/sagemaker/.installed: | $(VENV)/.has-test
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(@D) $(SAGEMAKER_TOOLKIT)
	touch $@

# NVIDIA's wheel holds a real Triton server. It needs a NumPy too old for the main environment.
.tools/triton/installed: | $(VENV)/.has-torch
	$(BIN)/python -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-deps nvidia-pytriton==0.7.0 onnxruntime==1.32.0 numpy==1.26.4
	touch $@

# Unpacked and not installed, since installing would start an SSH server for the whole machine.
$(SLURM):
	rm -rf $(@D) && mkdir -p $(@D)/packages/partial
	apt-get update -qq
	apt-get install -qqy --download-only --reinstall --no-install-recommends -o Dir::Cache::archives=$(CURDIR)/$(@D)/packages \
		slurmctld slurmd slurmdbd slurm-client slurm-wlm-basic-plugins slurm-wlm-mysql-plugin munge mariadb-server-core openssh-server
	for package in $(@D)/packages/*.deb; do dpkg --extract $$package $(@D); done
	touch $@

# Under our pins, pip would quietly take an MLflow that is years old. Its scikit-learn saves a model that ours loads.
$(MLFLOW): | $(VENV)/.has-torch
	$(BIN)/python -m venv --clear $(@D)
	$(BIN)/uv pip install --quiet --system-certs --python $(@D)/bin/python $(MLFLOW_PACKAGES) \
		|| $(@D)/bin/python -m pip install --quiet $(MLFLOW_PACKAGES)
	touch $@
MLFLOW_PACKAGES = 'mlflow==3.18.*' $(shell grep -E '^(scikit-learn|skops)==' constraints.txt)

$(OLDEST_RAY)/installed: tests/labs/oldest-ray.txt constraints.txt | $(VENV)/.has-torch
	$(BIN)/python -m venv --clear $(@D)
	grep -vE '^(ray|protobuf)==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt --requirement $<
	touch $@

$(PAGES)/bin/biome:
	$(need_micromamba)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(PAGES) --channel conda-forge biome=2 'nodejs>=22.7'

.tools/compose/bin/docker-compose:
	$(need_micromamba)
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/compose --channel conda-forge docker-compose
