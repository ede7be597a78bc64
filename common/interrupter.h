/* Keeps a thread from waiting on a peer's descriptor. The last close of a socket lingers for as
 * long as its maker asked, and a peer can send such a socket, even inside another. A signal ends
 * that wait, so a timer sends signals from interrupter_begin to interrupter_end, which go around a
 * receive or a close. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <time.h>

#define INTERRUPTER_SIGNAL SIGURG

struct interrupter {
    timer_t timer;
    bool has_timer;
};

/* For the calling thread. After a failure, with errno, the other calls do nothing. */
bool interrupter_open(struct interrupter *interrupter);
void interrupter_close(struct interrupter *interrupter);

void interrupter_begin(const struct interrupter *interrupter);
/* It keeps errno. */
void interrupter_end(const struct interrupter *interrupter);
