# shellcheck shell=bash
# What some tests need beyond Debian's packages. Each thing is made once, and kept between runs.

make_tools_folder
# shellcheck disable=SC2154 # from common.sh
export FERRULE_TEST_TOOLS=$tools

# The arguments that leave out the tests which cannot run here, and the reasons.
skip_arguments=()
skip_reasons=()

# Leaves out the tests whose names contain $1, for the reason $2.
skip() {
	[[ ${CI:-} != true ]] || die "cannot run the $1 tests, which CI must: $2"
	skip_arguments+=(--skip "$1")
	skip_reasons+=("SKIPPED the $1 tests: $2")
}

report_skips() {
	local reason
	for reason in "${skip_reasons[@]}"; do
		echo "$reason" >&2
	done
}

# For tests/integration/conda_forge/.
prepare_conda_forge() {
	local package
	if ! command -v micromamba >/dev/null; then
		skip conda_forge:: "micromamba is not installed"
		return
	fi
	for package in rdma-core={56,57,59,63,64,65} openmpi=5.0 actionlint; do
		install_from_conda_forge "$package"
	done
}

# Prints where this system gets its own release from, if that is Debian.
debian_archive() {
	local release
	grep -qx ID=debian /etc/os-release || return
	release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
	# shellcheck disable=SC2016 # apt expands it
	apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $release" |
		sed -n 1p | grep .
}

# Unpacks the package $2 of the Debian release $1, with all that it needs, into the folder $3.
unpack_from_debian() {
	local release=$1 package=$2 folder=$3 file
	local apt=(apt-get -qq -o "Dir::State=$folder/apt" -o "Dir::State::status=$folder/apt/status"
		-o "Dir::Cache=$folder/apt" -o "Dir::Etc::sourcelist=$folder/apt/sources.list"
		-o Dir::Etc::sourceparts=- -o Debug::NoLocking=true)
	rm -rf "$folder"
	mkdir -p "$folder"/apt/{lists,archives}/partial
	touch "$folder/apt/status"
	echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
		"$(debian_archive) $release main" >"$folder/apt/sources.list"
	"${apt[@]}" update --error-on=any &&
		"${apt[@]}" install --download-only --no-install-recommends "$package" || return
	for file in "$folder"/apt/archives/*.deb; do
		dpkg-deb --extract "$file" "$folder" || return
	done
	rm -rf "$folder/apt"
}

# For tests/integration/pyverbs.rs: a newer suite than this system's, with its own Python and
# rdma-core. Only Debian unstable has release 65, and keeps no old ones. Debian 13 has 56.
prepare_newest_pyverbs() {
	local folder=$FERRULE_TEST_TOOLS/pyverbs
	if ! debian_archive >/dev/null; then
		skip pyverbs::newest "its packages come from Debian's archive, which this system does not use"
		return
	fi
	[[ -e $folder/complete ]] && return
	step "Fetching rdma-core's test suite from Debian"
	(
		umask 022
		unpack_from_debian unstable 'python3-pyverbs=65.*' "$folder" ||
			unpack_from_debian trixie python3-pyverbs "$folder"
	) || die "cannot fetch python3-pyverbs"
	touch "$folder/complete"
}

# For tests/integration/containers.rs. The base image is this system's own release, so that it runs
# what is built here and no registry is needed.
prepare_containers() {
	local release
	if ! docker info >/dev/null 2>&1; then
		skip containers:: "no Docker engine answers"
		return
	fi
	if ! command -v apt-get >/dev/null; then
		skip containers:: "their base image is made with apt"
		return
	fi
	docker compose version >/dev/null 2>&1 || install_packages docker-compose
	release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
	export FERRULE_TEST_BASE_IMAGE=ferrule-test-base:$release
	docker image inspect "$FERRULE_TEST_BASE_IMAGE" >/dev/null 2>&1 && return

	install_packages mmdebstrap
	step "Making the image $FERRULE_TEST_BASE_IMAGE"
	# Through a file, because a failure halfway down a pipe would leave half an image.
	mkdir -p build
	as_root mmdebstrap --quiet --variant=apt "$release" build/base-image.tar
	docker import build/base-image.tar "$FERRULE_TEST_BASE_IMAGE" >/dev/null
	rm -f build/base-image.tar
}

# For tests/integration/packages.rs, and the Kubernetes example.
prepare_packages() {
	install_package_tools
	# With the system's Python, which is the one that `nobody` will install these wheels for.
	PATH=/usr/bin:$PATH install_from_pypi kubernetes kubernetes-validate==1.37.0
	[[ -e $tools/wheels/complete ]] || (
		umask 022
		"$tools/kubernetes/bin/pip" download --quiet --disable-pip-version-check \
			--dest "$tools/wheels" pytest==9.2.0
		touch "$tools/wheels/complete"
	)
	if ! command -v dpkg-shlibdeps >/dev/null; then
		skip packages::the_deb "dpkg is not installed"
		skip conda_forge::glibc "dpkg is not installed"
	fi
}
