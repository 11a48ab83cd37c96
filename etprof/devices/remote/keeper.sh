# Sent to a shell on the device, which then reads further commands until the connection closes.
# Whatever ends a run, this stops etprof's processes there and removes its files.
# It is plain POSIX, for dash, busybox, Android's mksh and macOS alike.

# The lock is a folder, since making one is atomic. It is not under TMPDIR, which differs by user.
for root in /data/local/tmp /tmp "$TMPDIR"; do
    if [ -d "$root" ] && [ -w "$root" ]; then break; fi
done
lock=$root/etprof.lock
folder=
watchdog=

# A job's .pid file holds its process id, which sshd and adbd also make its process group id.
stop() {
    if read -r pid < "$1"; then
        kill -9 "-$pid" || kill -9 "$pid"
        rm -f "$1"
    fi 2> /dev/null
}

clean_up() {
    for job in "$folder"/*.pid; do stop "$job"; done
    rm -rf "$folder"
    if rm "$lock/${folder##*/}"; then rmdir "$lock"; fi
}

# Updates a counter in the lock to show that its holder is alive. Cleans up if this shell is killed,
# or if no heartbeat comes for $1 seconds: sshd can take hours to notice a pulled cable.
watch() {
    trap 'kill "$nap"; wait; exit' TERM
    seconds=0 silence=0
    while kill -0 $$ && [ $silence -lt "$1" ]; do
        echo "$seconds $folder" > "$lock/${folder##*/}"
        sleep 1 &
        nap=$!
        wait $nap
        seconds=$((seconds + 1)) silence=$((silence + 1))
        if [ -d "$folder/heard" ] && rmdir "$folder/heard"; then silence=0; fi
    done
    clean_up
    kill -9 $$
}

leave() {
    if [ -n "$watchdog" ]; then
        kill "$watchdog"
        wait "$watchdog"
    fi
    if [ -n "$folder" ]; then clean_up; fi
}

# Prints "ready" and the folder for the run's files, or "busy" and the lock holder's counter.
take_lock() {
    if ! mkdir "$lock" 2> /dev/null; then
        if [ -d "$lock" ]; then
            echo "busy $(cat "$lock"/etprof.* 2> /dev/null)"
            return
        fi
        mkdir "$lock" || return
    fi
    if ! folder=$(mktemp -d "${TMPDIR:-$root}/etprof.XXXXXX"); then
        rmdir "$lock"
        return
    fi
    : > "$lock/${folder##*/}"
    watch "$1" < /dev/null > /dev/null 2>&1 &
    watchdog=$!
    echo "ready $folder"
}

# Removes a stale lock, whose counter has stopped, as after a reboot. $1 is its holder's folder.
break_lock() {
    case ${1##*/} in
        etprof.??????) rm "$lock/${1##*/}" && rm -rf "$1" && rmdir "$lock" ;;
        *) rmdir "$lock" ;;
    esac
}

# adbd sends HUP when the connection breaks. Ignore it: stdin closes next, which runs `leave`.
trap '' HUP PIPE
trap 'leave 2> /dev/null' EXIT
