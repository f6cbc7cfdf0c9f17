#!/usr/bin/env bash
# Builds and runs the conformance tests: run.sh sim | asan | gpu | nvcc (compile only; needs no GPU).
set -uo pipefail
mode=${1:?usage: run.sh sim|asan|gpu|nvcc}
root=$(cd "$(dirname "$0")/.." && pwd)
build=${BUILD_DIR:-$root/../../build/conformance-$mode}
tests=(wgmma gemm_wgmma tma language attention gemm_mma warp_matrix mistakes)
failed=0
fail() { echo "FAILED: $*"; failed=1; }
mkdir -p "$build"

case $mode in
  sim | asan) orders=(forward reverse random:1) limit=120 sizes=(512) ;;
  gpu | nvcc) orders=(gpu) limit=10 sizes=(4096 8192) ;;
  *) echo "unknown mode: $mode" >&2; exit 2 ;;
esac
compile_with_nvcc() { # unless the program is newer than all its sources
  local program=$build/$1 kernels=$root/../../kernels/cuda
  [[ -e $program && ! $(find "$root/conformance" "$kernels"/*.cuh -newer "$program") ]] && return
  nvcc -std=c++17 -O2 -gencode=arch=compute_90a,code=sm_90a -Xptxas -v -I"$kernels" "$root/conformance/$1.cu" \
    -o "$program" 2>"$program.ptxas" || { cat "$program.ptxas"; false; }
}
if [[ $mode == gpu || $mode == nvcc ]]; then # a GPU's machine may lack make
  export -f compile_with_nvcc
  export root build
  printf '%s\n' "${tests[@]}" | xargs -P "$(nproc)" -n 1 bash -c 'compile_with_nvcc "$0"' || exit 1
  # Only the planted mistakes may make ptxas spill, serialise wgmmas or ignore setmaxnreg.
  grep -E 'C75[0-9]{2}|[1-9][0-9]* bytes spill' --exclude=mistakes.ptxas "$build"/*.ptxas && fail "ptxas warnings"
  [[ $mode == nvcc ]] && exit $failed
else
  make -s -j"$(nproc)" -C "$build" -f "$root/conformance/Makefile" ROOT="$root" MODE="$mode" "${tests[@]}" || exit 1
fi

for order in "${orders[@]}"; do
  export CUDASIM_ORDER=$order
  for test in "${tests[@]}"; do
    timeout $limit "$build/$test" 2>"$build/stderr" | sed "s/^/$order $test: /" || { cat "$build/stderr"; fail "$test"; }
  done
  caught=0
  while IFS=';' read -r name on_gpu in_sim; do
    [[ $mode == gpu ]] && expected=$on_gpu || expected=$in_sim
    [[ $expected ]] || continue
    output=$(timeout $limit "$build/mistakes" "$name" 2>&1)
    if (($? != 0)) && grep -Eq "$expected" <<<"$output"; then ((++caught)); else fail "$name gave: $output"; fi
  done < <("$build/mistakes" list)
  echo "$order: $caught planted mistakes caught"
done

unset CUDASIM_ORDER
for size in "${sizes[@]}"; do timeout $((2 * limit)) "$build/gemm_wgmma" "$size" || fail "timing at $size"; done
"$build/gemm_mma" "${sizes[0]}"
((failed)) || echo "all passed"
exit $failed
