/* Takes away what would make two runs differ although their inputs are equal: the clocks, and the
 * random numbers that the C library draws for itself. The program's own random numbers stay. */
#include "client.h"
#include <errno.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <time.h>

#define FIRST_SECOND 1700000000ull
#define AT_RANDOM_BYTES 16

bool is_repeatable;
static uint64 clock_readings;

/* Every reading takes a millisecond, so that a program that waits for a time gets there. */
static uint64 read_milliseconds(void) {
    return FIRST_SECOND * 1000 + __atomic_add_fetch(&clock_readings, 1, __ATOMIC_RELAXED);
}

static long deliver(uint64 address, const void *value, size_t bytes) {
    return dr_safe_write((void *)address, bytes, value, NULL) ? 0 : -EFAULT;
}

static long deliver_time(uint64 address, uint64 units_per_millisecond) {
    uint64 now = read_milliseconds(), parts[2] = {now / 1000, now % 1000 * units_per_millisecond};
    return address ? deliver(address, parts, sizeof parts) : 0;
}

/* Without the vDSO, clocks are read by system calls. AT_RANDOM seeds the stack canary. */
void repeatable_adjust_auxiliary(Elf64_auxv_t *entry) {
    if (!is_repeatable) return;
    if (entry->a_type == AT_SYSINFO_EHDR) entry->a_type = AT_IGNORE;
    if (entry->a_type == AT_RANDOM) memcpy((void *)entry->a_un.a_val, "Tacit traces this", AT_RANDOM_BYTES);
}

bool repeatable_emulate(uint64 number, const uint64 *arguments, long *result) {
    if (!is_repeatable) return false;
    if (number == SYS_clock_gettime) {
        *result = deliver_time(arguments[1], 1000000);
    } else if (number == SYS_gettimeofday) {
        *result = deliver_time(arguments[0], 1000);
    } else if (number == SYS_time) {
        long seconds = read_milliseconds() / 1000;
        *result = arguments[0] && deliver(arguments[0], &seconds, sizeof seconds) ? -EFAULT : seconds;
    } else if (number == SYS_getrandom && arguments[1] == 8 && arguments[2] == GRND_NONBLOCK) {
        /* The key with which malloc marks free chunks. */
        *result = deliver(arguments[0], "\x9d\x31\xc7\x5b\xe3\x17\xa9\x6f", 8) ?: 8;
    } else {
        return false;
    }
    return true;
}

static void after_rdtsc(void) {
    void *context = dr_get_current_drcontext();
    dr_mcontext_t state = {.size = sizeof state, .flags = DR_MC_INTEGER};
    dr_get_mcontext(context, &state);
    uint64 cycles = read_milliseconds() * 1000000;
    state.xax = (uint)cycles, state.xdx = cycles >> 32;
    dr_set_mcontext(context, &state);
}

void repeatable_adjust(void *context, instrlist_t *block, instr_t *instruction) {
    int opcode = instr_get_opcode(instruction);
    if (is_repeatable && (opcode == OP_rdtsc || opcode == OP_rdtscp))
        dr_insert_clean_call_ex(context, block, instr_get_next(instruction), after_rdtsc,
                                DR_CLEANCALL_READS_APP_CONTEXT | DR_CLEANCALL_WRITES_APP_CONTEXT, 0);
}
