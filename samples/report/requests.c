/* Makes each of Valgrind's requests that tests of constant time use, and prints what it returns. */
#include <stdio.h>
#include <valgrind/memcheck.h>

#define APART __attribute__((noinline))

static unsigned char key[4] = {1, 2, 3, 4};
static volatile int sink;

APART static void hidden(void) { if (key[0] & 1) sink = 1; }
APART static void shown(void) { if (key[0] & 1) sink = 2; }
APART static long insists(void) { return VALGRIND_CHECK_MEM_IS_DEFINED(key + 1, 3); }

int main(void) {
    unsigned char bits[4] = {0}, low_bits[1] = {0x0f};
    printf("running %d\n", RUNNING_ON_VALGRIND);
    printf("undefined %ld\n", (long)VALGRIND_MAKE_MEM_UNDEFINED(key, sizeof key));
    printf("defined %ld\n", (long)VALGRIND_MAKE_MEM_DEFINED(key + 1, 1));
    printf("set %u\n", VALGRIND_SET_VBITS(key + 2, low_bits, 1));
    *(volatile unsigned char *)&key[3] &= 0x3c;
    printf("get %u\n", VALGRIND_GET_VBITS(key, bits, sizeof key));
    printf("bits %02x %02x %02x %02x\n", bits[0], bits[1], bits[2], bits[3]);
    printf("unaddressable %u\n", VALGRIND_GET_VBITS((void *)8, bits, 1));
    VALGRIND_DISABLE_ERROR_REPORTING;
    hidden();
    VALGRIND_ENABLE_ERROR_REPORTING;
    printf("errors %u\n", VALGRIND_COUNT_ERRORS);
    for (int i = 0; i < 1000; i++) shown();
    printf("errors %u\n", VALGRIND_COUNT_ERRORS);
    printf("first undefined %d\n", insists() == (long)(key + 2));
    return 0;
}
