# The tour that gpupool demo gives. Its arguments are the programs' folder, --simulate and --keep.
set -euo pipefail
programs=$1 simulate=$2 keep=$3
trace=$(dirname "$0")/train-step.trace
PATH=$programs:$PATH

fail() { printf 'demo: %s\n' "$*" >&2; exit 1; }
step() { printf '\n== %s\n' "$*"; }
show() { printf '$ %s\n' "$*"; "$@"; }

folder=$(mktemp -d -t gpupool-demo.XXXXXX)
vault= daemon= client=

# Each process is disowned, since the shell would otherwise print a line when it is killed.
wait_for_end() {
    while kill -0 "$1" 2>/dev/null; do sleep 0.05; done
}

clean_up() {
    for pid in $client $daemon $vault; do kill "$pid" 2>/dev/null && wait_for_end "$pid" || true; done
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
        [ -z "$client" ] || kill -0 "$client" 2>/dev/null ||
            fail "the job has stopped:"$'\n'"$(cat "$folder/client.log")"
        sleep 0.1
    done
    fail "gave up waiting for $what"
}

has_lease() { [[ $(gpupool leases 2>/dev/null) == *512MiB* ]]; }
has_no_lease() { ! has_lease; }

start_daemon() {
    : >"$folder/log"
    setsid gpupoold --listen "$GPUPOOL_SERVERS" "${flags[@]}" "$@" --vault "unix:$folder/vault.sock" \
        </dev/null >"$folder/log" 2>&1 &
    daemon=$!
    disown
    wait_for "the daemon" grep -qs "is ready" "$folder/log"
    cut -d ' ' -f 2- "$folder/log"
}

replace_daemon() {
    kill "$daemon"
    wait_for_end "$daemon"
    start_daemon --discard-state "$@" >/dev/null
}

shortfall() {
    gpupool devices --device 0 --json | sed -n 's/.*"vault_shortfall": "\(.*\)".*/\1/p'
}

# The arguments are more flags for the new daemon.
survive_a_kill() {
    local reason
    reason=$(shortfall)
    if [ -n "$reason" ]; then
        step "This daemon would not survive a kill: $reason"
        return
    fi

    step "Store 64 MiB under a name, and kill the daemon"
    head -c 64M /dev/urandom >"$folder/weights"
    show gpupool put "$folder/weights" --name weights --device 0
    show kill -KILL "$daemon"
    wait_for_end "$daemon"

    step "A new daemon finds the memory in the vault"
    start_daemon "$@"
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
flags=(--host-memory 8GiB)
if [ -n "$simulate" ]; then
    step "Start a vault and a daemon on SIMULATED GPUs ($simulate): a fake driver, with the bytes in host RAM"
    flags=(--simulate "$simulate")
    unset CUDA_VISIBLE_DEVICES
else
    step "Start a vault and a daemon"
fi
# Each is in a session of its own, so that with --keep it outlives this terminal.
setsid gpupool-vault --listen "unix:$folder/vault.sock" </dev/null >"$folder/vault.log" 2>&1 &
vault=$!
disown
wait_for "the vault" grep -qs "is ready" "$folder/vault.log"
start_daemon

step "List its devices"
show gpupool devices
gpupool run --reserve 1GiB --device 0 -- true 2>"$folder/client.log" ||
    fail "device 0 is too small or too full, since the demo needs 1 GiB of it besides the headroom:"$'\n'"$(cat "$folder/client.log")"

step "Replay a PyTorch training step through the clika_rt table"
show gpupool replay "$trace" --verify

step "A job reserves 512 MiB under a 2 s lease, and is killed"
echo '$ GPUPOOL_TTL=2s gpupool run --reserve 512MiB -- sleep 600 &'
GPUPOOL_TTL=2s gpupool run --reserve 512MiB -- sleep 600 </dev/null >"$folder/client.log" 2>&1 &
client=$!
disown
wait_for "the job" has_lease
show gpupool leases
show gpupool stats
show kill -KILL "$client"
wait_for_end "$client"
client=

step "Nobody renews its lease, so the memory comes back"
wait_for "the memory" has_no_lease
show gpupool stats

if [[ $(shortfall) == *"ulimit -n"* ]]; then
    step "ulimit -n is too low for a vault to keep whole GPUs, so go on with --device-memory 512MiB"
    replace_daemon --device-memory 512MiB
    survive_a_kill --device-memory 512MiB
    [ -z "$keep" ] || replace_daemon
else
    survive_a_kill
fi

if [ -n "$keep" ]; then
    trap - EXIT
    step "The daemon is still running${simulate:+, on SIMULATED GPUs}. To use it:"
    printf 'export GPUPOOL_SERVERS=%q PATH=%q:$PATH\n' "$GPUPOOL_SERVERS" "$programs"
    if [ -n "$simulate" ]; then
        printf '\nTo map their memory or call CUDA on them, add this, which hides any real GPU:\n'
        sed -n 's/.*a client needs: //p' "$folder/log"
    fi
    printf '\nIts log is %s. To stop it:\nkill %s %s && rm -r %q\n' "$folder/log" "$daemon" "$vault" "$folder"
fi
