/* gpupool top: a live view of all servers. Where stdout is not a terminal it prints one frame. */
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#include "client/cli/commands/stats.h"
#include "client/cli/commands/top/frame.h"
#include "client/cli/support/command.h"
#include "client/cli/support/or_exit.h"
#include "client/cli/support/selection.h"
#include "client/cli/support/terminal.h"

#define CURSOR_HOME "\x1b[H"
#define ERASE_BELOW "\x1b[J"
/* The terminal's alternate screen, with no cursor and no wrapping, and back. */
#define ENTER_FULL_SCREEN "\x1b[?1049h\x1b[?25l\x1b[?7l"
#define LEAVE_FULL_SCREEN "\x1b[?7h\x1b[?25h\x1b[?1049l"

struct top {
    struct cli *cli;
    struct frame frame;
};

static volatile sig_atomic_t wants_to_quit;

static int draw_server(const gpupool_server_info *server, void *context)
{
    struct top *top = context;
    if (!server->error)
        top->cli->output.has_answer = true;
    else if (top->frame.is_live)
        frame_draw_error(&top->frame, gpupool_error_message(server->error));
    else
        output_error(&top->cli->output, server->server, server->error);

    for (size_t i = 0; i < server->device_count; i++)
        if (is_selected(&top->cli->options, server->devices[i]->properties))
            frame_draw_device(&top->frame, server->devices[i]);
    return 0;
}

/* Gives the text of the next frame, from malloc. None of it is printed until it is whole, so that a
 * slow server leaves the last frame on the screen. */
static char *make_frame(struct top *top, int columns)
{
    char *text = NULL;
    size_t size;
    FILE *stream = or_exit(open_memstream(&text, &size));
    frame_begin(&top->frame, stream, columns);
    gpupool_error *error = gpupool_list_servers(top->cli->client, draw_server, top);
    if (error)
        frame_draw_error(&top->frame, gpupool_error_message(error));
    else if (top->frame.device_count == 0 && top->cli->options.device)
        frame_draw_error(&top->frame, "no server has that device");
    error_free(error);
    (void)fclose(stream);
    return or_exit(text);
}

static void show_once(struct top *top)
{
    char *text = make_frame(top, screen_size().columns);
    (void)fputs(text, stdout);
    free(text);
    if (top->frame.device_count == 0)
        top->cli->output.has_failed = true;
}

/* Divides the rows that the frame's other lines leave among the devices' holders. */
static void fit_holder_lines(struct frame *frame, int rows)
{
    int lines = rows - (frame->line_count - frame->holder_count);
    if (frame->device_count > 0)
        lines /= frame->device_count;
    frame->holder_lines = lines < 1 ? 1 : lines;
}

static void redraw_screen(struct top *top)
{
    struct screen screen = screen_size();
    int rows = screen.rows - 1; /* The last is for the hint. */
    char *text = make_frame(top, screen.columns);
    const char *end = text;
    for (int row = 0; *end && row < rows; row++)
        end = strchr(end, '\n') + 1;

    printf(CURSOR_HOME "%.*s", (int)(end - text), text);
    if (*end)
        (void)fputs("more below: narrow it with --server or --device; ", stdout);
    (void)fputs("q quits" ERASE_BELOW, stdout);
    (void)fflush(stdout);
    free(text);
    fit_holder_lines(&top->frame, rows);
}

/* SIGWINCH only ends the wait, so that the frame is redrawn at the new size. */
static void on_signal(int number)
{
    if (number != SIGWINCH)
        wants_to_quit = 1;
}

static void wait_for_key(uint64_t interval, bool has_keyboard)
{
    struct pollfd keyboard = {.fd = has_keyboard ? STDIN_FILENO : -1, .events = POLLIN};
    char key = 'q';
    if (poll(&keyboard, 1, (int)min_u64(interval / MILLISECOND, INT32_MAX)) > 0 &&
        (read(STDIN_FILENO, &key, 1) <= 0 || key == 'q' || key == 'Q'))
        wants_to_quit = 1;
}

static void show_live(struct top *top)
{
    const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGWINCH};
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal}, NULL);
    struct termios before, raw;
    bool has_keyboard = tcgetattr(STDIN_FILENO, &before) == 0;
    if (has_keyboard) {
        raw = before;
        raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
        tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    }
    (void)fputs(ENTER_FULL_SCREEN, stdout);
    while (!wants_to_quit) {
        redraw_screen(top);
        if (!wants_to_quit)
            wait_for_key(top->cli->options.interval, has_keyboard);
    }
    (void)fputs(LEAVE_FULL_SCREEN, stdout);
    if (has_keyboard)
        tcsetattr(STDIN_FILENO, TCSANOW, &before);
}

/* A hung server would freeze the live view for as long as the timeout. */
static void shorten_default_timeout(void)
{
    setenv("GPUPOOL_TIMEOUT", "1s", 0);
}

static int run_top(struct cli *cli)
{
    if (cli->output.is_json)
        return run_stats(cli);
    struct top top = {
        .cli = cli, .frame = {.is_live = has_capable_terminal(), .holder_lines = MAX_HOLDER_LINES}};
    output_begin(&cli->output, "devices");
    if (top.frame.is_live)
        show_live(&top);
    else
        show_once(&top);
    output_count_item(&cli->output);
    frame_forget_histories(&top.frame);
    return output_end(&cli->output);
}

const struct command top_command = {
    .name = "top",
    .summary = "watch all devices and their biggest holders",
    .flags = TAKES(DEVICE) | TAKES(INTERVAL),
    .before_connecting = shorten_default_timeout,
    .run = run_top,
};
