#!/usr/bin/env bash
# Usage: gate.sh BUILD_FOLDER > FILE
# Prints the hashes of weight_bits.cpp on each set of kernels and on two ranks. Run it before and
# after a change that should alter no result, and compare the two files.
set -euo pipefail
program=$1/tests/weight_bits

for kernels in "" AVX2 portable; do
  echo "kernels: ${kernels:-the fastest}"
  AMPENGINE_CPU_KERNELS=$kernels "$program"
done

if [ -d "$1/tests/cuda/stand_in" ]; then
  echo "kernels: CUDA, on the stand-in for a GPU"
  LD_LIBRARY_PATH=$1/tests/cuda/stand_in LD_PRELOAD=libcuda.so.1 "$program" cuda
fi

echo "two ranks"
export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=${MASTER_PORT:-29517} OMP_NUM_THREADS=1
RANK=1 LOCAL_RANK=1 "$program" >/dev/null &
RANK=0 LOCAL_RANK=0 "$program"
wait $!
