#include <sys/epoll.h>

#include "server/direct/loop.h"
#include "tests/unit/unit.h"

static struct direct_context context = {.may_spin = true};
static struct loop loop;

__typeof__(epoll_wait) real_epoll_wait __asm__("__real_epoll_wait");
__typeof__(epoll_wait) wrapped_epoll_wait __asm__("__wrap_epoll_wait");

/* The daemon stops just before the loop's first look for events, which is that of a spin. */
int wrapped_epoll_wait(int epoll, struct epoll_event *events, int count, int timeout_ms)
{
    if (!context.stop_deadline) {
        context.stop_deadline = monotonic_ns();
        inbox_wake(&loop.inbox);
    }
    return real_epoll_wait(epoll, events, count, timeout_ms);
}

TEST(a_loop_that_learns_of_the_stop_while_it_spins_ends)
{
    assert_ok(loop_start(&loop, &context));
    require(loop_join(&loop, monotonic_ns() + 20 * SECOND));
    loop_destroy(&loop);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_loop_that_learns_of_the_stop_while_it_spins_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
