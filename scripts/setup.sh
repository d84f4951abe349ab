# shellcheck shell=bash
# Functions that install what the build needs into .deps/. Sourced by ./run and .ci/run, with $root
# set to the project's folder.

pinned_torch=2.11.0
deps=$root/.deps

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'run: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }

# make_venv FOLDER
make_venv() {
  "$1/bin/python" -m pip --version >/dev/null 2>&1 && return
  have python3 || die "python3 is needed to install dependencies; install Python 3.10 or newer"
  python3 -m venv --clear "$1" || die "python3 cannot make a virtual environment; install python3-venv"
}

# pip_once FOLDER ARGUMENTS...: installs into a virtual environment, unless that was done before.
pip_once() {
  local venv=$1 stamp
  shift
  stamp=$venv/installed-$(printf '%s' "$*" | cksum | cut -d' ' -f1)
  [ -f "$stamp" ] && return
  say "installing $* into ${venv#"$root"/}"
  make_venv "$venv"
  "$venv/bin/python" -m pip install --quiet --no-compile "$@" >&2 || die "pip could not install $*"
  touch "$stamp"
}

# torch_folder PYTHON: prints where that Python's torch is, without the slow import.
torch_folder() {
  "$1" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])'
}

# install_torch VERSION full|cpu: installs the official wheel. "cpu" leaves out some 2 GB of CUDA
# libraries; the wheel's CPU half still loads two small ones.
install_torch() {
  local venv=$deps/torch-$1 toolkit
  if [ "$2" = full ]; then
    pip_once "$venv" "torch==$1" numpy
    return
  fi
  pip_once "$venv" --no-deps "torch==$1"
  toolkit=$(sed -n 's/^Requires-Dist: cuda-toolkit\[.*\]\(==[0-9.]*\).*/\1/p' \
    "$(torch_folder "$venv/bin/python")"-*.dist-info/METADATA | head -n 1)
  [ -z "$toolkit" ] || pip_once "$venv" "cuda-toolkit[cudart,cupti]$toolkit"
}

# Also sets $caching to the CMake arguments for ccache. With them no path of the checkout reaches an
# object file or its hash, so that checkouts share one cache.
install_build_tools() {
  caching=()
  if have ccache; then
    local launcher="env;CCACHE_BASEDIR=$root;CCACHE_NOHASHDIR=1;ccache"
    caching=("-DCMAKE_CXX_COMPILER_LAUNCHER=$launcher" "-DCMAKE_CUDA_COMPILER_LAUNCHER=$launcher")
  fi
  have "${CXX:-c++}" || die "no C++ compiler found; install g++ 12 or newer"
  PATH=$deps/tools/bin:$PATH
  local version
  version=$(cmake --version 2>/dev/null | sed -n '1s/[^0-9]*//p') || true
  if ! have ninja || ! printf '3.25\n%s\n' "${version:-0}" | sort -CV; then
    pip_once "$deps/tools" 'cmake>=3.25' ninja
    hash -r
  fi
}

# Unpacks the distribution's packages of the small libraries into .deps/small, without root. Where
# that cannot be done, CMake looks for installed copies and downloads the rest.
install_small_libraries() {
  local packages=(libfmt-dev libspdlog-dev libcli11-dev nlohmann-json3-dev libxxhash-dev googletest
    libpcre2-dev libcurl4-openssl-dev libgloo-dev zlib1g-dev libutf8proc-dev libcsv-dev)
  [ "$(cat "$deps/small/packages" 2>/dev/null)" = "${packages[*]}" ] && return
  have apt-get && have dpkg-deb || return 0
  say "fetching ${packages[*]}"
  local work=$deps/small-download package
  local apt=(-q -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache"
    -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
  rm -rf "$work"
  mkdir -p "$work/lists/partial" "$work/cache" "$work/files"
  apt-get "${apt[@]}" update >&2 || true  # one dead source does not matter
  if (cd "$work" && apt-get "${apt[@]}" download "${packages[@]}" >&2); then
    for package in "$work"/*.deb; do dpkg-deb -x "$package" "$work/files"; done
    # These two are seldom installed, so their shared libraries come along.
    (cd "$work" && for package in libutf8proc-dev libcsv-dev; do
      runtime=$(dpkg-deb -f "$package"_*.deb Depends | cut -d' ' -f1)
      apt-get "${apt[@]}" download "$runtime" >&2 && dpkg-deb -x "$runtime"_*.deb files
    done)
    echo "${packages[*]}" >"$work/files/usr/packages"
    rm -rf "$deps/small"
    mv "$work/files/usr" "$deps/small"
  else
    say "apt could not fetch them; CMake will look elsewhere"
  fi
  rm -rf "$work"
}

# Compilers that include LibTorch take about 2 GB each.
build_jobs() {
  local by_memory
  by_memory=$(awk '/^MemTotal/ { print int($2 / 2500000) + 1 }' /proc/meminfo)
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((by_memory < $(nproc) ? by_memory : $(nproc)))}"
}

# configure PRESET TORCH_ROOT [CMAKE ARGUMENTS...]: runs CMake unless it ran with these before.
configure() {
  local preset=$1 folder=$root/build/$1
  local arguments=("-DAMPENGINE_TORCH_ROOT=$2" "-DAMPENGINE_DEPENDENCY_ROOT=$deps/small"
    "-DAMPENGINE_WERROR=${AMPENGINE_WERROR:-OFF}" "${caching[@]}" "${@:3}")
  [ "$(cat "$folder/arguments" 2>/dev/null)" = "${arguments[*]}" ] && return
  say "configuring build/$preset"
  cmake -S "$root" --preset "$preset" "${arguments[@]}" >&2
  printf '%s' "${arguments[*]}" >"$folder/arguments"
}

# build PRESET [TARGET...]
build() {
  local targets=("${@:2}")
  cmake --build "$root/build/$1" --parallel "$(build_jobs)" --target "${targets[@]:-all}" >&2
}
