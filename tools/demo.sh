#!/usr/bin/env bash
# A tour of gpupool on this machine. ./run demo builds first, then runs this.
set -euo pipefail
cd "$(dirname "$0")/.."
build=${GPUPOOL_BUILD:-$PWD/build}
PATH=$build/bin:$PATH

fail() { printf 'demo: %s\n' "$*" >&2; exit 1; }
step() { printf '\n== %s\n' "$*"; }
show() { printf '$ %s\n' "$*"; "$@"; }

simulate= keep=
while [ $# != 0 ]; do
    case $1 in
    --simulate) simulate=${2:-} && shift && [ -n "$simulate" ] || fail "--simulate needs GPUs, such as h100,t4" ;;
    --simulate=?*) simulate=${1#*=} ;;
    --keep) keep=1 ;;
    *) echo "Usage: ./run demo [--simulate h100,a100,t4,gtx1650] [--keep]" >&2 && exit 2 ;;
    esac
    shift
done

folder=$(mktemp -d /tmp/gpupool-demo.XXXXXX)
vault= daemon= client=
clean_up() {
    for pid in $client $daemon $vault; do kill "$pid" 2>/dev/null && wait "$pid" || true; done
    rm -rf "$folder"
}
trap clean_up EXIT

wait_for() {
    local what=$1
    shift
    for _ in $(seq 600); do
        "$@" && return
        kill -0 "$vault" 2>/dev/null || fail "the vault has stopped:"$'\n'"$(cat "$folder/vault.log")"
        [ -z "$daemon" ] || kill -0 "$daemon" 2>/dev/null ||
            fail "the daemon has stopped:"$'\n'"$(cat "$folder/log")"
        sleep 0.1
    done
    fail "gave up waiting for $what"
}

active_bytes() {
    gpupool stats --device 0 --json | grep -o '"active_bytes": [0-9]*' | head -n 1 | tr -dc 0-9
}
is_empty() { [ "$(active_bytes)" = 0 ]; }

start_daemon() {
    : >"$folder/log"
    env "${settings[@]}" setsid gpupoold --listen "$GPUPOOL_SERVERS" --host-memory 8GiB \
        --vault "unix:$folder/vault.sock" </dev/null >"$folder/log" 2>&1 &
    daemon=$!
    wait_for "the daemon" grep -qs "is ready" "$folder/log"
    cut -d ' ' -f 2- "$folder/log"
}

survive_a_kill() {
    step "Store 64 MiB under a name, and kill the daemon"
    head -c 64M /dev/urandom >"$folder/weights"
    show gpupool put "$folder/weights" --name weights --device 0
    show kill -KILL "$daemon"
    wait "$daemon" 2>/dev/null || true

    step "A new daemon finds the memory in the vault"
    start_daemon
    show gpupool names
    show gpupool get weights "$folder/copy"
    show cmp "$folder/weights" "$folder/copy"
    echo "Every byte has survived."
    gpupool rm weights >/dev/null
    rm "$folder/weights" "$folder/copy"
}

# Settings that the caller has for real servers must not reach this one.
unset "${!GPUPOOL_@}"
export GPUPOOL_SERVERS=unix:$folder/gpupool.sock
settings=()
if [ -n "$simulate" ]; then
    step "Start a vault and a daemon on SIMULATED GPUs ($simulate): a fake driver, with the bytes in host RAM"
    settings=(-u CUDA_VISIBLE_DEVICES "LD_LIBRARY_PATH=$build/fake_cuda" "FAKE_CUDA_DEVICES=$simulate" FAKE_CUDA_LABEL=simulated
        "FAKE_CUDA_STATE=$folder/gpus")
else
    step "Start a vault and a daemon"
fi
# Each is in a session of its own, so that with --keep it outlives this terminal.
setsid gpupool-vault --listen "unix:$folder/vault.sock" </dev/null >"$folder/vault.log" 2>&1 &
vault=$!
wait_for "the vault" grep -qs "is ready" "$folder/vault.log"
start_daemon

step "List its devices"
show gpupool devices

step "Replay a PyTorch training step through the clika_rt table"
show gpupool replay examples/train-step.trace --verify

step "A client takes 512 MiB under a 2 s lease, and is killed"
GPUPOOL_TTL=2s "$build/examples/hold" 512 >"$folder/client" &
client=$!
wait_for "the client" grep -qs holding "$folder/client"
show gpupool leases
show gpupool stats
show kill -KILL "$client"
wait "$client" 2>/dev/null || true
client=

step "Nobody renews its lease, so the memory comes back"
wait_for "the memory" is_empty
show gpupool stats

shortfall=$(gpupool devices --device 0 --json | sed -n 's/.*"vault_shortfall": "\(.*\)".*/\1/p')
if [ -z "$shortfall" ]; then
    survive_a_kill
else
    step "This daemon would not survive a kill: $shortfall"
fi

if [ -n "$keep" ]; then
    trap - EXIT
    step "The daemon is still running${simulate:+, on SIMULATED GPUs}. To use it:"
    printf 'export GPUPOOL_SERVERS=%s PATH=%q:$PATH\n' "$GPUPOOL_SERVERS" "$build/bin"
    printf '\nIts log is %s. To stop it:\nkill %s %s && rm -r %s\n' "$folder/log" "$daemon" "$vault" "$folder"
fi
