# shellcheck shell=bash
# What the scripts beside this file share. Sourcing it enters the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# Enough to build Ferrule, and a program that uses it.
build_packages=(build-essential cmake pkg-config libclang-dev libibverbs-dev librdmacm-dev)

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

# Leaves an optimised Ferrule in build/, which is laid out like a prefix.
build_ferrule() {
	command -v cargo >/dev/null || die "Rust is needed, and cargo is not on the PATH"
	step "Building Ferrule"
	cmake -S . -B build --log-level=WARNING
	cmake --build build
}

# Makes a folder that everyone can read, in a place where anyone might have made it first.
own_folder() {
	mkdir -p "$1"
	[[ -O $1 && ! -L $1 ]] || die "$1 belongs to someone else"
	chmod 755 "$1"
}
