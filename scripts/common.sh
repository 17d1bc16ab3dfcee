# shellcheck shell=bash
# What the scripts beside this file share. Sourcing it enters the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# Enough to build Ferrule, and a program that uses it.
build_packages=(build-essential cmake pkg-config libclang-dev libibverbs-dev librdmacm-dev)

# What comes from other places than the system's packages. Each thing is kept between runs.
tools=${FERRULE_TEST_TOOLS:-${TMPDIR:-/tmp}/ferrule-tools-$EUID}

step() {
	printf '\n== %s\n' "$*"
}

die() {
	printf '%s: %s\n' "${0##*/}" "$*" >&2
	exit 1
}

as_root() {
	if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Installs the build packages and those named, unless they are all there.
install_packages() {
	local package wanted=("${build_packages[@]}" "$@") missing=()
	if ! command -v apt-get >/dev/null; then
		echo "This is not Debian or Ubuntu. Assuming the equivalents of: ${wanted[*]}" >&2
		return
	fi
	for package in "${wanted[@]}"; do
		dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>/dev/null |
			grep -qx installed || missing+=("$package")
	done
	((${#missing[@]})) || return 0

	step "Installing ${missing[*]}"
	as_root apt-get update -qq
	as_root env DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq --yes --no-install-recommends "${missing[@]}"
}

# Builds Ferrule in the folder $1, which is then laid out like a prefix. Options for CMake may follow.
build_ferrule() {
	local folder=$1
	command -v cargo >/dev/null || die "Rust is needed, and cargo is not on the PATH"
	step "Building Ferrule"
	cmake -S . -B "$folder" --log-level=WARNING "${@:2}"
	cmake --build "$folder"
}

# Runs two functions at once, each in a subshell, and fails if either does. Unlike a background
# job, a pipeline ends at Ctrl-C.
side_by_side() {
	{ "$1" >&3 | { "$2" </dev/null; }; } 3>&1
}

# Makes a folder that everyone can read, in a place where anyone might have made it first.
own_folder() {
	mkdir -p "$1"
	[[ -O $1 && ! -L $1 ]] || die "$1 belongs to someone else"
	chmod 755 "$1"
}

# A folder that the caller has named is the caller's to vouch for.
make_tools_folder() {
	[[ -n ${FERRULE_TEST_TOOLS:-} ]] || own_folder "$tools"
}

# Installs a package from conda-forge into a folder of its own under $tools.
install_from_conda_forge() {
	local package=$1 folder=$tools/${1/=/-}
	make_tools_folder
	[[ -e $folder/complete ]] && return
	step "Installing $package from conda-forge"
	rm -rf "$folder"
	(umask 022 && micromamba create --quiet --yes --prefix "$folder" \
		--override-channels --channel conda-forge "$package")
	touch "$folder/complete"
}

# Makes $tools/$1 a virtual environment with the Python packages that follow.
install_from_pypi() {
	local folder=$tools/$1 packages=("${@:2}")
	make_tools_folder
	grep -qsxF "${packages[*]}" "$folder/complete" && return
	step "Installing ${packages[*]}"
	python3 -m venv --clear "$folder"
	"$folder/bin/pip" install --quiet --disable-pip-version-check "${packages[@]}"
	echo "${packages[*]}" >"$folder/complete"
}

# What scripts/package needs. With micromamba, that includes glibc 2.28, in $sysroot.
install_package_tools() {
	local package=sysroot_linux-${HOSTTYPE#x86_}=2.28
	install_from_pypi package scikit-build-core==1.1.2 auditwheel==6.8.2 patchelf==0.19.3.0
	command -v micromamba >/dev/null || return 0
	install_from_conda_forge "$package"
	# shellcheck disable=SC2034 # for the caller
	sysroot=$tools/${package/=/-}/$HOSTTYPE-conda-linux-gnu/sysroot
}
