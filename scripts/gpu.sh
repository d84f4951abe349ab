# shellcheck shell=bash
# ./run gpu: what needs a GPU, without a network. It builds against the LibTorch inside Python's
# torch, or AMPENGINE_TORCH_ROOT, with the small libraries from .deps/small or the system.
# gpu_run.py is the whole run in under ten minutes; the stages here are the longer ones.

gpu_tests=$root/build/gpu/tests/ampengine_tests

# Sets $python to one that has torch, and $torch to the LibTorch.
find_torch() {
  python=python3
  torch_folder python3 >/dev/null 2>&1 || python=$deps/torch-$pinned_torch/bin/python
  [ -x "$python" ] || python=python3
  torch=${AMPENGINE_TORCH_ROOT:-$(torch_folder "$python" 2>/dev/null || true)}
  [ -n "$torch" ] || die "python3 has no torch; install it, or set AMPENGINE_TORCH_ROOT"
}

gpu_configure() {
  find_torch
  [ -d "$deps/small" ] || [ -d /usr/include/spdlog ] ||
    die ".deps/small is missing; make it with ./run gpu fetch where there is a network, and copy it here"
  PATH=$deps/tools/bin:$PATH
  have cmake && have ninja && have nvcc || die "the GPU stages need cmake, ninja and nvcc on the PATH"
  configure gpu "$torch"
}

gpu_build() {
  gpu_configure
  build gpu
}

# gpu_pack FOLDER: the programs for gpu_run.py, to be taken to a machine with the same torch.
gpu_pack() {
  gpu_configure
  local build=$root/build/gpu file status=0
  # A program that does not build must not cost the others.
  cmake --build "$build" --parallel "$(build_jobs)" --target ampengine_tests gpt bench_worker stand_in \
    -- -k 0 >&2 || status=$?
  mkdir -p -- "$1/stand_in"
  for file in tests/ampengine_tests examples/gpt/gpt bench/bench_worker \
    "src/$(readlink "$build/src/libampengine.so")" "lm/$(readlink "$build/lm/libampengine_lm.so")"; do
    strip -o "$1/${file##*/}" "$build/$file" || status=$?
  done
  # Apart from the others, or it would be taken for the driver on a real GPU too.
  strip -o "$1/stand_in/libcuda.so.1" "$build/tests/cuda/stand_in/libcuda.so.1" || status=$?
  return "$status"
}

require_gpu() {
  nvidia-smi -L >&2 2>/dev/null || die "no NVIDIA GPU found; ./run gpu build works without one"
}

gpu_test() {
  # With this set, a test that finds no GPU or no CUDA kernels fails instead of skipping.
  AMPENGINE_REQUIRE_GPU=1 ctest --test-dir "$root/build/gpu" --output-on-failure --no-tests=error \
    --parallel "$(($(nproc) / 4 + 1))"
}

gpu_sanitize() {
  have compute-sanitizer || die "compute-sanitizer is not on the PATH; it comes with the CUDA toolkit"
  local tool
  for tool in memcheck racecheck synccheck; do
    say "compute-sanitizer $tool"
    # Without LibTorch's cache each tensor is an allocation of its own, whose bounds are checked.
    AMPENGINE_REQUIRE_GPU=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
      compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=run_grid --kernel-name kns=apply_kernel \
      --kernel-name kns=run_teams \
      "$gpu_tests" --gtest_brief=1 --gtest_filter='*KernelFaults.*/cuda:*MasterKernels.*/cuda:*MultiTensor.*/cuda:*Clip.*/cuda:Compact.Each*/cuda:Compact.AWeight*/cuda:Muon.Follows*/cuda:Norms.*/cuda:Swiglu.*/cuda:Rotary.*/cuda:Loss.*/cuda'
  done
}

# gpu_bench [SUITE...]: each suite takes a few minutes at most.
gpu_bench() {
  "$python" "$root/bench/bench.py" --worker "$root/build/gpu/bench/bench_worker" \
    --device cuda --out runs/bench-gpu "$@"
}

run_gpu() {
  case ${1:-all} in
    fetch)
      install_small_libraries
      [ -d "$deps/small" ] || die "fetching needs apt-get; or install the libraries on the GPU machine"
      ;;
    build) gpu_build ;;
    test) require_gpu; gpu_build; gpu_test ;;
    sanitize) require_gpu; gpu_build; gpu_sanitize ;;
    bench) require_gpu; gpu_build; gpu_bench "${@:2}" ;;
    pack)
      [ $# -eq 2 ] && [ -n "$2" ] || die "pack needs one folder: ./run gpu pack FOLDER"
      gpu_pack "$2"
      ;;
    all | -*)
      [ "${1:-}" != all ] || shift
      find_torch
      exec "$python" "$root/scripts/gpu_run.py" --torch "$torch" "$@"
      ;;
    *) die "unknown stage \"$1\"; choose fetch, pack, build, test, sanitize or bench" ;;
  esac
}
