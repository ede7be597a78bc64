/* Tells systemd how the service is doing. */
#pragma once

/* Sends a line such as "READY=1" to NOTIFY_SOCKET, if that is set. A failure is ignored. */
__attribute__((format(printf, 1, 2))) void notify_systemd(const char *format, ...);
