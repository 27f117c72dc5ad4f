# make submit-train GPUS=4 [DATA=... OUT=... NAME=... CONFIG=... CLUSTER=... IMAGE=... ARGS='--epochs 50']

SCRIPTS := $(dir $(lastword $(MAKEFILE_LIST)))scripts
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# torch's build: CUDA=13, which PyPI has, or CUDA=12.6 for P100, V100 and drivers before 580. The environment keeps
# its choice, so that a later `make` does not switch back.
INSTALLED_CUDA := $(or $(shell cat $(VENV)/.cuda 2>/dev/null),13)
CUDA := $(INSTALLED_CUDA)
ifeq ($(CUDA),12.6)
  # The last releases that have a CUDA 12.6 build.
  TORCH := torch==2.14.1+cu126 torchvision==0.29.1+cu126
  TORCH_INDEX ?= https://download.pytorch.org/whl/cu126
  BUILD_ARGS := --build-arg 'TORCH=$(TORCH)' --build-arg 'TORCH_INDEX=$(TORCH_INDEX)'
else ifneq ($(CUDA),13)
  $(error CUDA=$(CUDA) is not a choice. Use CUDA=13 or CUDA=12.6)
endif
SWITCHING := $(filter-out $(INSTALLED_CUDA),$(CUDA))
# After `make launcher`, submitting needs no more, but `make setup` adds the rest.
COMPLETING := $(and $(wildcard $(VENV)/launcher.txt),$(filter setup demo test test-quick lint bench,$(MAKECMDGOALS)))

# The user's values reach the command through the environment, unexpanded, so that spaces, quotes and $ stay text.
# ARGS alone is a piece of command line.
OPTIONS := DATA OUT NAME CONFIG CLUSTER GPUS IMAGE FOLDS SOURCE
unexport $(OPTIONS) ARGS
MAKEOVERRIDES :=
$(foreach name,$(OPTIONS),$(eval export YB_$(name) := $$(value $(name))))
option = $(if $(YB_$(1)),--$(2)="$$YB_$(1)")

# With neither DATA nor CONFIG: ./yolobatch.yaml if there is one, else the demo dataset.
ifeq ($(YB_DATA)$(YB_CONFIG)$(filter --data --data=% --config --config=%,$(value ARGS)),)
  ifneq ($(wildcard yolobatch.yaml),)
    YB_CONFIG := yolobatch.yaml
    NOTICE := No DATA or CONFIG given: using ./yolobatch.yaml.
  else
    DEMO := --demo --out=out/demo-slurm
    NOTICE := No DATA, CONFIG or ./yolobatch.yaml: using the demo dataset.
  endif
else ifeq ($(YB_OUT)$(YB_CONFIG)$(filter --config --config=%,$(value ARGS)),)
  YB_OUT := out
endif

PLACE = $(call option,OUT,out) $(call option,NAME,name)
GIVEN = $(DEMO) $(call option,CONFIG,config) $(call option,DATA,data) $(PLACE) $(call option,CLUSTER,cluster)
SUBMIT = --submit $(GIVEN) $(call option,IMAGE,image)
LIKELY_OUT = $(dir $(firstword $(wildcard $(addsuffix /.yolobatch,out out/demo-slurm out/demo)) out/))
say = $(if $(NOTICE),@echo '$(NOTICE)')
LOOK = $(if $(DEMO),--out=$(LIKELY_OUT)) $(call option,CONFIG,config) $(PLACE) $(value ARGS)

ENGINE ?= $(if $(shell command -v podman),podman,docker)
APPTAINER ?= $(if $(shell command -v apptainer),apptainer,singularity)
SIF ?= images/yolobatch.sif
TAG = "$${YB_IMAGE:-localhost/yolobatch}"
export YOLOBATCH_BUILT_IMAGE := $(abspath $(wildcard $(SIF)))

.PHONY: help setup launcher demo test test-quick lint bench bench-gpu bench-gpu-wheels image sif push
.PHONY: reinstall submit-convert submit-anchors submit-train submit-evolve submit-crossval submit-predict
.PHONY: status logs cancel

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

setup: $(INSTALLED) ## create .venv, with the project and its test tools; CUDA=12.6 for older GPUs and drivers

create_venv = @$(SCRIPTS)/create-venv $(VENV) $(PYTHON)

# pip takes either build of torch for the other, and their CUDA libraries share file names. So the old ones go first,
# once the new build is known to be there.
$(INSTALLED): pyproject.toml $(if $(SWITCHING)$(COMPLETING),reinstall)
	$(create_venv)
ifneq ($(SWITCHING),)
	$(if $(TORCH),$(BIN)/python -m pip install --dry-run --no-deps --index-url '$(TORCH_INDEX)' $(TORCH))
	rm -f $@
	$(BIN)/python -m pip list --local --format=freeze | sed -n -E 's/^(torch|torchvision|triton|(nvidia|cuda)[-_].*)==.*/\1/p' | \
		xargs --no-run-if-empty $(BIN)/python -m pip uninstall --yes
	echo $(CUDA) > $(VENV)/.cuda
endif
	$(if $(TORCH),$(BIN)/python -m pip install --index-url '$(TORCH_INDEX)' $(TORCH))
	$(BIN)/python -m pip install --editable '.[dev]'
	rm -f $(VENV)/launcher.txt
	touch $@

launcher: ## instead of setup, on a login node: only what submitting needs, without torch
	$(create_venv)
	sed -n '/^dependencies/,/make launcher/s/^ *"\(.*\)",$$/\1/p' pyproject.toml > $(VENV)/launcher.txt
	$(BIN)/python -m pip install --requirement $(VENV)/launcher.txt s3fs gcsfs adlfs
	$(BIN)/python -m pip install --no-deps --editable .
	touch $(INSTALLED)

demo: setup ## generate a small dataset and run everything on it, offline
	@$(BIN)/yolobatch demo $(PLACE) $(value ARGS)

test: setup ## all tests
	$(BIN)/python -m pytest $(value ARGS)

test-quick: setup ## the short tests, which train nothing and start no server
	$(BIN)/python -m pytest -m 'not slow' $(value ARGS)

lint: setup ## ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup $(VENV)/classic ## time every command beside its peer
	$(BIN)/python -m tests.benchmarks.commands

WHEELS ?= build/wheels
WHEELS_PYTHON ?= 3.12
bench-gpu-wheels: ## gather in WHEELS what bench-gpu needs on an offline machine that has torch
	$(SCRIPTS)/run-pip download --quiet --no-deps --only-binary=:all: --python-version $(WHEELS_PYTHON) \
		$(foreach glibc,2_28 2_17,--platform manylinux_$(glibc)_x86_64) --platform manylinux2014_x86_64 \
		--dest $(WHEELS) --requirement tests/benchmarks/gpu-wheels.txt

# Without .venv it uses the machine's own Python (3.12 or later) and torch, and the wheels. setup.py can read
# pip's --ignore-requires-python only in its environment form.
bench-gpu: PYTHON ?= python3
bench-gpu: ## check the CUDA path, and time it beside ultralytics; offline, within 10 minutes
ifeq ($(wildcard $(INSTALLED)),)
	PIP_IGNORE_REQUIRES_PYTHON=1 $(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
		--target build/site . $(wildcard $(WHEELS)/*.whl)
	PYTHONPATH="$(CURDIR)/build/site:$$PYTHONPATH" $(PYTHON) -m tests.benchmarks.gpu $(value ARGS)
else
	$(BIN)/python -m tests.benchmarks.gpu $(value ARGS)
endif

image: ## build the container image, as IMAGE; takes CUDA=12.6; ARGS go to the build
	$(ENGINE) build --file images/Dockerfile --tag $(TAG) $(BUILD_ARGS) $(value ARGS) .

push: ## push IMAGE to its registry
	$(ENGINE) push $(value ARGS) $(TAG)

sif: ## turn the built image into a SIF, which submissions then use
	rm -f images/image.tar
	$(ENGINE) save --output images/image.tar $(TAG)
	$(APPTAINER) build --force $(value ARGS) $(SIF).partial images/Apptainer.def
	mv $(SIF).partial $(SIF)
	rm images/image.tar

submit-convert: setup ## submit conversion and the split
	$(say)
	@$(BIN)/yolobatch prepare $(SUBMIT) $(value ARGS)

submit-anchors: setup ## submit everything up to the anchors
	$(say)
	@$(BIN)/yolobatch anchors $(SUBMIT) $(value ARGS)

submit-train: setup ## submit everything, training on GPUS GPUs
	$(say)
	@$(BIN)/yolobatch run $(SUBMIT) $(call option,GPUS,gpus) $(value ARGS)

submit-evolve: setup ## submit a search for hyperparameters, each trial on GPUS GPUs
	$(say)
	@$(BIN)/yolobatch evolve $(SUBMIT) $(call option,GPUS,gpus) $(value ARGS)

submit-crossval: setup ## submit a cross-validation in FOLDS folds, each on GPUS GPUs
	$(say)
	@$(BIN)/yolobatch crossval $(SUBMIT) $(call option,FOLDS,folds) $(call option,GPUS,gpus) $(value ARGS)

submit-predict: setup ## submit prediction on the images and videos of SOURCE
	@$(BIN)/yolobatch predict --submit $(call option,CLUSTER,cluster) $(call option,IMAGE,image) \
		$(call option,SOURCE,source) $(LOOK)

status: setup ## show how far the run is
	@$(BIN)/yolobatch status $(LOOK)

logs: setup ## print its logs
	@$(BIN)/yolobatch logs $(LOOK)

cancel: setup ## cancel its jobs
	@$(BIN)/yolobatch cancel $(LOOK)

# The classic YOLOv5, which tests and benchmarks compare with. It gets a folder of its own: its pins clash with ours.
test test-quick: $(VENV)/classic
$(VENV)/classic: | $(INSTALLED)
	$(BIN)/python -m pip install --no-deps --upgrade --target $@.partial yolov5==7.0.14 'setuptools<80'
	mv $@.partial $@
