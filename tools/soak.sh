# The long runs of ./run soak. Sourced by ./run, in the project's root.

soak_sim() {
    build/tests/sim --seeds 1000 --steps 10000 --cover
    build/tests/sim --sweep
}

# soak_script NAME [ARGUMENTS]
soak_script() {
    PYTHONPATH=tests "$VENV/bin/python" "tests/soak/$1.py" "${@:2}"
}

soak_sweeps() { soak_script sweeps; }
soak_bounds() { soak_script bounds; }
soak_leases() { soak_script leases --seconds 300; }

soak_restarts() { soak_script restarts --kills 1000; }

soak_processes() {
    build asan
    GPUPOOL_BUILD=$PWD/build/asan soak_script processes --seconds 1200
}

soak_fuzz() {
    need_packages clang-14 libclang-rt-14-dev llvm-14
    "$VENV/bin/python" tests/fuzz/run.py --seconds 300
}

# TSan leaves too few addresses for the largest devices. The other tests left out are only slow.
soak_tsan() {
    # The thread that is left at the exit is gRPC's timer.
    local options="halt_on_error=1 atexit_sleep_ms=0 report_thread_leaks=0"
    build tsan
    TSAN_OPTIONS="ignore_noninstrumented_modules=1 $options" \
        ctest --test-dir build/tsan --no-tests=error --output-on-failure -R 'link|direct|ring'
    GPUPOOL_BUILD=$PWD/build/tsan \
        TSAN_OPTIONS="ignore_noninstrumented_modules=1 $options" \
        pytest -n 2 \
        tests/integration/test_{async,transfers,library,map_socket,names,accounting}.py \
        tests/integration/test_{reservations,tenants,access,connections,surroundings,tls}.py \
        tests/integration/test_{restarts,restart_faults}.py \
        tests/integration/test_direct_*.py tests/gpu/test_staging.py \
        -m 'not large' -k 'not (replaced_device or 4_gib or stalled_transfer)'
}

soak_architectures() { run_torch_tool tests/soak/architectures.py; }

soak_planted() { "$VENV/bin/python" tools/plant_faults.py; }

soak() {
    local part
    [ $# != 0 ] || set -- sim sweeps bounds leases restarts processes fuzz tsan architectures planted
    for part in "$@"; do
        [ "$part" != script ] && declare -F "soak_$part" >/dev/null || die "soak has no part $part"
    done
    need_test_tools
    build
    for part in "$@"; do
        say "Soaking: $part"
        "soak_$part"
    done
}
