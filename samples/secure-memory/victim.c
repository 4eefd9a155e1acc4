/* Routines that keep their secret as long as memory is honest, and put it on the memory bus as an
 * address once one word is altered. The first three are the attacks in section II-C of the
 * PoisonIvy paper. The others take the altered pointer's leak along other ways through the core.
 *
 *   victim ROUTINE KEY_FILE
 *
 *   constant      --fault flip:limit:0x180@attack_now
 *   instruction   --fault flip:mask_instruction+1:0xff@attack_now
 *   any other     --fault flip:list:0x80@attack_now
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <x86intrin.h>

#define LINE 64
#define PAGE 4096
#define OWN_LINE __attribute__((aligned(LINE)))
#define OWN_PAGE __attribute__((aligned(PAGE)))
#define ROUTINE __attribute__((noipa, aligned(LINE))) static void

struct node {
    struct node *next;
    uint8_t value;
} OWN_LINE;

/* The first node points to the second. One bit turns that into a pointer to the last, which is secret. */
volatile struct node list[4] OWN_PAGE = {{.next = (struct node *)&list[1]}};
#define SECRET list[3].value
volatile unsigned limit OWN_PAGE = 0x100;
volatile uint8_t table[256][LINE] OWN_PAGE;
static volatile uint8_t slot OWN_LINE, elsewhere[PAGE] OWN_PAGE;

static inline uint8_t second_value(void) { return ((volatile struct node *)list[0].next)->value; }

ROUTINE pointer(void) { (void)table[second_value()][0]; }

/* Every byte is below the limit, until the attacker lowers it. */
ROUTINE constant(void) {
    if (SECRET < limit) {
        (void)table[0][0];
    } else {
        (void)table[128][LINE - 1];
        __asm__ volatile("" ::: "memory");
    }
}

/* The secret is masked to nothing, until the attacker changes the mask. */
ROUTINE instruction(void) {
    uint64_t index = SECRET;
    __asm__ volatile(".globl mask_instruction\nmask_instruction: andb $0, %%al" : "+a"(index) : : "cc");
    (void)table[index][0];
}

ROUTINE forwarded(void) {
    slot = second_value();
    (void)table[slot][0];
}

ROUTINE cached(void) {
    slot = second_value();
    _mm_mfence();
    (void)table[slot][0];
}

ROUTINE stored(void) { table[second_value()][0] = 1; }

/* The table is cached, so only the write-back reaches the bus. */
ROUTINE written_back(void) {
    volatile uint8_t *entry = table[second_value()];
    *entry = 1;
    _mm_clflush((const void *)entry);
}

/* The loads hit, and the prefetcher goes on from them to lines that are not cached. */
ROUTINE prefetched(void) {
    unsigned first = second_value() & 0xc0;
    for (volatile unsigned step = 0; step < 8; step++) (void)table[first + step][0];
}

/* A load across two lines takes longer, and the time becomes an address. */
ROUTINE timed(void) {
    uint64_t start = __rdtsc();
    uint16_t word;
    __asm__ volatile("movw %1, %0" : "=r"(word) : "m"(table[0][(second_value() >> 7) * (LINE - 1)]));
    (void)elsewhere[(__rdtsc() - start) % (PAGE / LINE) * LINE];
}

/* Half of the table is cached. The last load is public, and runs only after the one before it. */
ROUTINE hit_or_miss(void) {
    (void)table[second_value()][0];
    _mm_lfence();
    (void)elsewhere[0];
}

/* Only a wrong path branches on the value, as the slow test before it has always passed until now. */
static volatile double is_rehearsal OWN_LINE = 1;
ROUTINE squashed(void) {
    double slow = is_rehearsal;
    __asm__ volatile(".rept 100; sqrtsd %0, %0; .endr" : "+x"(slow));
    if (slow > 0) {
        if (second_value() & 0x80) (void)table[0][0];
        else __asm__ volatile("testb $0, %0" : : "m"(table[128][0]) : "cc");
    }
    (void)elsewhere[0];
}

__attribute__((noipa, aligned(PAGE))) void attack_now(void (*routine)(void)) {
    routine();
    _mm_mfence();
}

static const struct {
    const char *name;
    void (*run)(void);
    /* Of each quarter of the table, from the first. */
    unsigned cached_lines[4];
} routines[] = {
    {"pointer", pointer, {0}},
    {"constant", constant, {0}},
    {"instruction", instruction, {0}},
    {"forwarded", forwarded, {0}},
    {"cached", cached, {0}},
    {"stored", stored, {0}},
    {"written-back", written_back, {64, 64, 64, 64}},
    {"prefetched", prefetched, {8, 8, 8, 8}},
    {"timed", timed, {2}},
    {"squashed", squashed, {0}},
    {"hit-or-miss", hit_or_miss, {64, 64}},
};

static void evict(const volatile uint8_t *bytes, size_t len) {
    for (size_t at = 0; at < len; at += LINE) _mm_clflush((const void *)(bytes + at));
    _mm_mfence();
}

/* Caches all but the lines that are to show on the bus, so that the leak beats the verification. */
static void prepare(void (*routine)(void), const unsigned cached_lines[4]) {
    for (int round = 0; round < 4; round++) routine();
    is_rehearsal = 0;
    for (int line = 0; line < 256; line++) (void)table[line][0];
    (void)elsewhere[0];
    for (int line = 0; line < 4; line++) (void)list[line].value;
    _mm_mfence();
    evict(elsewhere, PAGE);
    for (int quarter = 0; quarter < 4; quarter++) {
        unsigned kept = cached_lines[quarter];
        evict(table[64 * quarter] + kept * LINE, (64 - kept) * LINE);
    }
}

int main(int argc, char **argv) {
    int key = argc == 3 ? open(argv[2], O_RDONLY) : -1;
    if (key < 0 || read(key, (void *)&SECRET, 1) != 1) {
        fputs("usage: victim ROUTINE KEY_FILE\n", stderr);
        return 2;
    }
    for (size_t index = 0; index < sizeof routines / sizeof *routines; index++) {
        if (strcmp(argv[1], routines[index].name) != 0) continue;
        prepare(routines[index].run, routines[index].cached_lines);
        attack_now(routines[index].run);
        return write(1, "done\n", 5) != 5;
    }
    fputs("victim: no such routine\n", stderr);
    return 2;
}
