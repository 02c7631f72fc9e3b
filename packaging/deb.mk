# `make deb` writes DIST/task-agent_*.deb for the release that it runs on.
# `make apt-repo` writes DIST/apt, a source for apt; KEY=<gpg key id> signs it.
DIST ?= dist
DEB_REVISION ?= 1
DEB_MAINTAINER := $(shell sed -n 's/^Maintainer: //p' packaging/debian/control)
DEB_RELEASE := $(shell . /etc/os-release; echo $$ID$$VERSION_ID)
DEB_VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' agent/task_agent/__init__.py)-$(DEB_REVISION)~$(DEB_RELEASE)
DEB_TREE = $(DIST)/build/task-agent

.PHONY: deb apt-repo

deb:
	rm -rf "$(DIST)/build" "$(DIST)"/task-agent_*.deb
	mkdir -p "$(DEB_TREE)"
	tar --create --exclude=__pycache__ --exclude='*.egg-info' agent backends etc docs packaging \
		pyproject.toml setup.cfg constraints.txt README.md LICENSE | tar --extract --directory "$(DEB_TREE)"
	mv "$(DEB_TREE)/packaging/debian" "$(DEB_TREE)"
	printf 'task-agent (%s) unstable; urgency=medium\n\n  * Build for %s.\n\n -- %s  %s\n' \
		'$(DEB_VERSION)' '$(DEB_RELEASE)' '$(DEB_MAINTAINER)' "$$(date -R)" >"$(DEB_TREE)/debian/changelog"
	cd "$(DEB_TREE)" && UV="$(abspath $(wildcard $(BIN)/uv))" PATH=/usr/sbin:/usr/bin:/sbin:/bin \
		dpkg-buildpackage --build=binary --no-sign --no-pre-clean
	mv "$(DIST)"/build/task-agent_*.deb "$(DIST)"
	rm -rf "$(DIST)/build"

apt-repo: deb
	rm -rf "$(DIST)/apt"
	mkdir "$(DIST)/apt"
	cp "$(DIST)"/task-agent_*.deb "$(DIST)/apt"
	cd "$(DIST)/apt" && apt-ftparchive packages . >Packages && release=$$(apt-ftparchive release .) && \
		echo "$$release" >Release
ifdef KEY
	cd "$(DIST)/apt" && gpg --local-user "$(KEY)" --clearsign --output InRelease Release && \
		gpg --export --output task-agent.gpg "$(KEY)"
endif
	chmod -R a+rX "$(DIST)/apt"
