# Needs Python 3.11 or later. Each target builds its own virtual environment in .venvs/.
PYTHON ?= python3
# LeRobot needs Python 3.12: pyenv's if it has one, else one that uv finds or fetches.
LEROBOT_PYTHON ?= $(or $(shell pyenv prefix 3.12 2> /dev/null),3.12)
UV := .venvs/uv/bin/uv
LINKS := $(addprefix --find-links ,$(PIP_FIND_LINKS))
INSTALL = $(UV) pip install --quiet --python $(@D) $(LINKS)
EXTRAS := --extra video --extra plot --extra classic-control --extra mujoco --extra pettingzoo
EGL := libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libopengl0
PYTEST := --quiet --numprocesses auto --maxprocesses 4 --dist worksteal
DRAW := import mujoco; context = mujoco.GLContext(8, 8); context.make_current(); context.free()
WINDOWS ?= $(CURDIR)/.venvs/windows
# The overrides keep Wine from fetching Mono and Gecko.
WINE = WINEPREFIX=$(WINDOWS)/prefix WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml=' \
	WINEPATH='Z:$(WINDOWS)/python;Z:$(WINDOWS)/python/Library/bin' wine
FOR_WINDOWS = $(UV) pip install --quiet $(LINKS) --python-platform x86_64-pc-windows-msvc --python-version 3.11 \
	--target $(@D)/venv/Lib/site-packages
# Python compiles the few modules that are imported, and must keep them. Compiling all at install takes minutes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run docs fuzz test test-quick lint test-current test-oldest test-accelerated test-robots test-lerobot test-windows bench bench-lerobot bench-flatland bench-scale bench-jax lock

run: .venvs/run/ready
	.venvs/run/bin/gymbal run compiled:MountainCar-v0 --envs 1024 --episodes 1024 --seed 0 \
		--policy examples/mountain_car.py:push --video out/video --plot out/returns.png

docs: .venvs/docs/ready
	PATH="$(CURDIR)/.venvs/docs/bin:$$PATH" mkdocs build --strict

# Linting and installing each keep about one core busy, so they run side by side.
test:
	$(MAKE) --no-print-directory -j2 lint docs .venvs/oldest/ready .venvs/accelerated/ready
	$(MAKE) --no-print-directory -j1 test-current test-oldest test-accelerated

test-quick: .venvs/current/ready
	.venvs/current/bin/pytest $(PYTEST)

lint: .venvs/current/ready
	.venvs/current/bin/ruff check
	.venvs/current/bin/ruff format --check
	.venvs/current/bin/mypy
	.venvs/current/bin/lint-imports

test-current test-oldest test-accelerated test-robots: test-%: .venvs/%/ready
	@[ "$$(uname)" != Linux ] || MUJOCO_GL=$${MUJOCO_GL:-egl} .venvs/$*/bin/python -c '$(DRAW)' || { \
		echo "The tests render MuJoCo through EGL. On Debian or Ubuntu: apt-get install $(EGL)" >&2; exit 1; }
	.venvs/$*/bin/pytest $(PYTEST) --stack $* --durations 10

fuzz: .venvs/current/ready
	.venvs/current/bin/python -m tests.fuzz --seconds $(or $(SECONDS),300) --seed $(or $(SEED),0)

# Every file that has a test against real LeRobot, and of those only the tests that are named after it.
test-lerobot: .venvs/lerobot/ready
	HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 .venvs/lerobot/bin/pytest --quiet --stack current -k lerobot \
		$$(grep -rl 'importorskip("lerobot' tests --include 'test_*.py')

# Under Wine, Python cannot start with its output in a file. So that goes through a pipe.
test-windows $(WINDOWS)/ready: SHELL := bash -o pipefail
test-windows: $(WINDOWS)/ready
	PYTHONPATH='Z:$(CURDIR)/src' $(WINE) $(WINDOWS)/venv/Scripts/python.exe -m pytest --quiet --stack windows \
		$(or $(TESTS),tests/core tests/batch tests/engines) 2>&1 | cat

bench: .venvs/bench/ready
	.venvs/bench/bin/python -m benchmarks $(PARTS)
ifndef PARTS
	$(MAKE) --no-print-directory -j1 bench-flatland bench-scale bench-jax
	.venvs/bench/bin/python -m benchmarks.chart
endif

# LeRobot's fastest decoder, torchcodec, needs FFmpeg's shared libraries.
bench-lerobot: .venvs/lerobot/ready
	test -d .venvs/ffmpeg || micromamba create --yes --quiet --prefix .venvs/ffmpeg --channel conda-forge 'ffmpeg=7'
	HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 LD_LIBRARY_PATH=$(CURDIR)/.venvs/ffmpeg/lib \
		.venvs/lerobot/bin/python -m benchmarks.shuffled

# Flatland needs NumPy 1.
bench-flatland: .venvs/oldest/ready
	.venvs/oldest/bin/python -m benchmarks.trees

# Ray is locked beside RLlib, which needs an older Gymnasium.
bench-scale: .venvs/oldest/ready
	.venvs/oldest/bin/python -m tests.offline benchmarks.scale

bench-jax: .venvs/accelerated/ready
	.venvs/accelerated/bin/python -m benchmarks.jax
	.venvs/accelerated/bin/python -m benchmarks.cuda

# A local version such as +cpu names one machine's build, so it is left out.
lock: $(UV)
	for stack in current oldest accelerated robots bench; do \
		$(UV) pip compile pyproject.toml $(EXTRAS) --group $$stack $(LINKS) --python-version 3.11 \
			--quiet --no-header --no-annotate > .venvs/lock.txt || exit; \
		sed 's/+.*//' .venvs/lock.txt > requirements/$$stack.txt; \
	done
	$(UV) pip compile pyproject.toml --group lerobot --python-version 3.12 \
		--quiet --no-header --no-annotate > .venvs/lock.txt
	cp .venvs/lock.txt requirements/lerobot.txt
	$(UV) pip compile pyproject.toml --group docs --python-version 3.11 \
		--quiet --no-header --no-annotate > .venvs/lock.txt
	cp .venvs/lock.txt requirements/docs.txt

$(UV):
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv --constraint requirements/current.txt

.venvs/run/ready: pyproject.toml requirements/current.txt | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) $(@D)
	$(INSTALL) --editable '.[video,plot]' --constraint requirements/current.txt
	touch $@

# NumPy 1.26, ManiSkill and dm_control have no build for a later Python.
STACK_PYTHON = >=3.11,<3.13
.venvs/lerobot/ready: STACK_PYTHON = $(LEROBOT_PYTHON)
.venvs/%/ready: pyproject.toml requirements/%.txt | $(UV)
	$(UV) venv --quiet --clear --python '$(STACK_PYTHON)' $(@D)
	$(INSTALL) --editable . --requirement requirements/$*.txt
	touch $@

# Python for Windows, and a virtual environment of it. Wine 8 cannot load the newest safetensors.
$(WINDOWS)/ready: pyproject.toml requirements/oldest.txt | $(UV)
	@(command -v wine && command -v micromamba) > /dev/null || { echo "This needs Wine and micromamba." >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(@D)/python --platform win-64 --channel conda-forge python=3.11
	$(WINE) $(@D)/python/python.exe -m venv --without-pip $(@D)/venv 2>&1 | cat
	$(FOR_WINDOWS) --requirement pyproject.toml --group windows --constraint requirements/oldest.txt
	$(FOR_WINDOWS) --no-deps safetensors==0.4.2
	touch $@
