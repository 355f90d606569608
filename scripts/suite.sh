# shellcheck shell=bash
# Shared by the scripts that work on one Debian release. The host's own release is used in place;
# any other lives in a root file system under the cache.

cache=${FENCELINE_CACHE:-/var/cache/fenceline}
host_suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Sets `suite`, and `root`, which is empty for the host.
choose_suite() {
  case ${1:-} in
    bookworm | trixie | forky) suite=$1 ;;
    *) die "the suite is bookworm, trixie or forky, not '${1:-}'" ;;
  esac
  root=$cache/$suite
  [[ $suite != "$host_suite" ]] || root=
}

# Prints a dpkg-query FORMAT for each PACKAGE that the current root knows.
query() { dpkg-query --admindir="$root/var/lib/dpkg" -W -f "$1" "${@:2}" 2>/dev/null || true; }

# Prints "MIRROR RELEASE" for each apt source of Debian's own that the current root has.
mirrors() {
  # shellcheck disable=SC2016 # apt expands these
  apt-get -o Dir="$root/" indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' \
    'Created-By: Packages' 'Component: main' |
    awk -v suite="$1" '$2 ~ "^" suite "(-updates|-security)?$" && !seen[$0]++'
}
