/* Slows the program's timers on CPU clocks. Those clocks count the tracer's work too, so a watchdog such as
 * haproxy's would take a traced thread for one that is stuck. */
#include "client.h"
#include <errno.h>
#include <sys/syscall.h>
#include <time.h>

/* Roughly how many times slower than on its own a program runs under the analysis, and with its writes reported. */
#define SLOWDOWN 16
#define SLOWDOWN_WITH_WRITES 256
#define NANOSECONDS 1000000000ull
/* Longer times never run out either way, and are left as they are. */
#define LONGEST_SECONDS (1 << 24)

/* The id of each timer on a CPU clock, plus one. A process has one for each thread, if any. */
static uint64 slowed[1024];

/* Negative ids name the clock of some process or thread, unless their low bits say that it is a device's. */
static bool is_cpu_clock(clockid_t clock) {
    return clock == CLOCK_PROCESS_CPUTIME_ID || clock == CLOCK_THREAD_CPUTIME_ID || (clock < 0 && (clock & 7) != 3);
}

static uint64 *entry_of(int timer) { return &slowed[(uint)timer % COUNT(slowed)]; }

/* A time that is not zero stays so, as zero disarms a timer. The kernel judges a malformed one. */
static void scale(struct timespec *time, uint64 times, uint64 divided_by) {
    if ((uint64)time->tv_sec > LONGEST_SECONDS || (uint64)time->tv_nsec >= NANOSECONDS) return;
    uint64 scaled = ((time->tv_sec * NANOSECONDS + time->tv_nsec) * times + divided_by - 1) / divided_by;
    *time = (struct timespec){scaled / NANOSECONDS, scaled % NANOSECONDS};
}

static uint64 slowdown(void) { return reports_writes ? SLOWDOWN_WITH_WRITES : SLOWDOWN; }

static long tell_program(uint64 address, struct itimerspec setting) {
    scale(&setting.it_value, 1, slowdown());
    scale(&setting.it_interval, 1, slowdown());
    return dr_safe_write((void *)address, sizeof setting, &setting, NULL) ? 0 : -EFAULT;
}

void timers_note_creation(const uint64 *arguments) {
    int timer;
    if (!dr_safe_read((void *)arguments[2], sizeof timer, &timer, NULL)) return;
    if (is_cpu_clock(arguments[0])) *entry_of(timer) = timer + 1ull;
    /* The child of a fork counts its ids from the start again. */
    else if (*entry_of(timer) == timer + 1ull) *entry_of(timer) = 0;
}

bool timers_emulate(uint64 number, const uint64 *arguments, long *result) {
    if (number != SYS_timer_settime && number != SYS_timer_gettime) return false;
    int timer = arguments[0];
    if (timer < 0 || *entry_of(timer) != timer + 1ull) return false;
    struct itimerspec new, old;
    if (number == SYS_timer_gettime) {
        *result = raw_syscall(number, timer, (long)&old, 0, 0) ?: tell_program(arguments[1], old);
        return true;
    }
    /* The clock itself runs on as it does, so a point on it is not moved. */
    if (!dr_safe_read((void *)arguments[2], sizeof new, &new, NULL)) return false;
    if (!(arguments[1] & TIMER_ABSTIME)) scale(&new.it_value, slowdown(), 1);
    scale(&new.it_interval, slowdown(), 1);
    *result = raw_syscall(number, timer, arguments[1], (long)&new, (long)&old);
    if (*result == 0 && arguments[3]) *result = tell_program(arguments[3], old);
    return true;
}
