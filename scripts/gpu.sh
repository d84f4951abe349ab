# shellcheck shell=bash
# ./run gpu: everything that needs a GPU, in stages that each take under ten minutes and use no
# network. It builds against the LibTorch inside Python's torch, or AMPENGINE_TORCH_ROOT, with the
# small libraries from .deps/small or the system.

gpu_tests=$root/build/gpu/tests/ampengine_tests

gpu_build() {
  local torch=${AMPENGINE_TORCH_ROOT:-} python
  for python in python3 "$deps/torch-$pinned_torch/bin/python"; do
    [ -n "$torch" ] || torch=$(torch_folder "$python" 2>/dev/null) || true
  done
  [ -n "$torch" ] || die "python3 has no torch; install it, or set AMPENGINE_TORCH_ROOT"
  [ -d "$deps/small" ] || [ -d /usr/include/spdlog ] ||
    die ".deps/small is missing; make it with ./run gpu fetch where there is a network, and copy it here"
  PATH=$deps/tools/bin:$PATH
  have cmake && have ninja && have nvcc || die "the GPU stages need cmake, ninja and nvcc on the PATH"
  configure gpu "$torch"
  build gpu
}

require_gpu() {
  nvidia-smi -L >&2 2>/dev/null || die "no NVIDIA GPU found; ./run gpu build works without one"
}

gpu_test() {
  # With this set, a test that finds no GPU or no CUDA kernels fails instead of skipping.
  AMPENGINE_REQUIRE_GPU=1 ctest --test-dir "$root/build/gpu" --output-on-failure --no-tests=error
}

gpu_sanitize() {
  have compute-sanitizer || die "compute-sanitizer is not on the PATH; it comes with the CUDA toolkit"
  local tool
  for tool in memcheck racecheck synccheck; do
    say "compute-sanitizer $tool"
    # Without LibTorch's cache each tensor is an allocation of its own, whose bounds are checked.
    AMPENGINE_REQUIRE_GPU=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
      compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=run_grid --kernel-name kns=apply_kernel \
      "$gpu_tests" --gtest_brief=1 --gtest_filter='*KernelFaults.*/cuda:*MasterKernels.*/cuda:*MultiTensor.*/cuda:*Clip.*/cuda:Compact.Each*/cuda:Compact.AWeight*/cuda:Muon.Follows*/cuda'
  done
}

# gpu_bench [SUITE...]: each suite takes a few minutes at most.
gpu_bench() {
  local python=python3
  torch_folder python3 >/dev/null 2>&1 || python=$deps/torch-$pinned_torch/bin/python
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
    all) require_gpu; gpu_build; gpu_test; gpu_sanitize; gpu_bench ;;
    *) die "unknown stage \"$1\"; choose fetch, build, test, sanitize or bench" ;;
  esac
}
