/* Leaks in helpers, of which some callers have been accepted. NEW_CALLER and SECOND_CALL each add a use. */
#include <string.h>
#include <valgrind/memcheck.h>

#define APART __attribute__((noinline))

static unsigned char tag[32] = {1}, wanted[32] = {2};
static volatile unsigned char table[256];
static volatile size_t size = sizeof tag;
static volatile int sink;

APART static void is_equal(void) { sink = memcmp(tag, wanted, size) == 0; }
APART static void look_up(void) { sink = table[tag[0]]; }

APART static void self_test(void) {
    is_equal();
    look_up();
#ifdef SECOND_CALL
    is_equal();
#endif
    sink++;
}

APART static void check_tag(void) {
#ifdef NEW_CALLER
    is_equal();
#endif
    sink++;
}

int main(void) {
    VALGRIND_MAKE_MEM_UNDEFINED(tag, sizeof tag);
    self_test();
    check_tag();
    return 0;
}
