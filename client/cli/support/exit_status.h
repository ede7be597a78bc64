/* What the program's exit status means. docs/cli.md promises these numbers. */
#pragma once

enum exit_status {
    EXIT_OK = 0,
    EXIT_FAILED = 1,
    EXIT_USAGE = 2,
    EXIT_UNREACHED = 3,
    /* gpupool run uses these two as a shell does. */
    EXIT_CANNOT_EXECUTE = 126,
    EXIT_NOT_FOUND = 127,
};
