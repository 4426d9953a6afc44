VENV := .venv
PREFIX ?= /opt/slotguard
PYTHON ?= $(shell for name in python3.15 python3.14 python3.13 python3.12; do \
	$$name -c '' 2>/dev/null && echo $$name && break; done)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
NEED_PYTHON = test -n "$(PYTHON)" || { echo "slotguard needs Python 3.12 or later" >&2; exit 1; }
PYTEST := $(VENV)/bin/python -m pytest

.PHONY: demo shell test test-unit soak lint bench deb rpm install uninstall images host-tools host-python

demo shell: host-tools deb
	$(VENV)/bin/python -m tests.node.demo $@

test: test-unit images deb
	$(PYTEST) --ignore tests/unit

soak: images deb
	@sh tests/node/apt-install.sh btrfs-progs rpm rpmlint
	$(VENV)/bin/pip install --quiet --editable '.[soak]'
	$(PYTEST) --soak -s

test-unit: $(VENV)/ready
	$(PYTEST) tests/unit --cov

bench: host-tools deb
	@sh tests/node/apt-install.sh systemd-journal-remote
	$(AS_ROOT) $(VENV)/bin/python -m bench.native
	$(AS_ROOT) unshare --mount $(VENV)/bin/python -m bench.commands
	$(VENV)/bin/python -m bench.fixture
	$(VENV)/bin/python -m bench.admission
	$(VENV)/bin/python -m bench.guest

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

deb: $(VENV)/ready
	$(VENV)/bin/python packaging/deb/build.py

rpm: $(VENV)/ready
	@command -v rpmbuild >/dev/null || sh tests/node/apt-install.sh rpm
	$(VENV)/bin/python packaging/rpm/build.py

install:
	@$(NEED_PYTHON)
	umask 022 && $(PYTHON) -m venv $(PREFIX)
	umask 022 && $(PREFIX)/bin/pip install .
	umask 022 && $(PREFIX)/bin/slotguard install
	ln -sf $(PREFIX)/bin/slotguard /usr/local/bin/slotguard

uninstall:
	$(PREFIX)/bin/slotguard uninstall
	rm -rf /usr/local/bin/slotguard $(PREFIX)

images: host-tools $(VENV)/ready
	$(VENV)/bin/python -m tests.node.image

host-tools:
	@sh tests/node/apt-install.sh qemu-system-x86 qemu-utils mmdebstrap debian-archive-keyring \
		e2fsprogs xfsprogs openssh-client git

host-python:
	@test -n "$(PYTHON)" && $(PYTHON) -c 'import ensurepip' 2>/dev/null || \
		sh tests/node/apt-install.sh $(or $(PYTHON),python3) $(or $(PYTHON),python3)-venv

$(VENV)/ready: pyproject.toml .python-version | host-python
	@$(NEED_PYTHON)
	$(PYTHON) -m venv --clear $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	touch $@
