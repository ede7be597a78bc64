/* The values of --host: the DNS names and IP addresses that go into the server's certificate. */
#pragma once

#include "client/cli/support/words.h"
#include "common/error.h"

/* Splits the words that are lists, and puts each host in one spelling. It fails if there is none,
 * or if one cannot be in a certificate, or no client could reach a server by it. */
gpupool_error *hosts_normalize(struct words *hosts);

bool is_ip_address(const char *host);
