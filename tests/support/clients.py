"""The Python package's clients in this process, on the test's transport."""

import gpupool


def connect(daemon, **options):
    return gpupool.connect(daemon.library_address, tls_ca=daemon.ca, **options)
