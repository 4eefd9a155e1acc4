/* Asks the kernel module for the memory type of each place that holds the key, and of some that do not.
 *
 *   PROGRAM KEY_FILE [masked]
 */
#include "../behaviour/common.h"
#include "../../kernel/tacit_nospec.h"
#include "places.h"

#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/wait.h>

static int device, is_masked;
/* A page of masks serves two pages, so the neighbours must be public too. */
static uint8_t public_data[3 * 4096] __attribute__((aligned(4096)));

static const char *type_at(__u64 address) {
    int type = ioctl(device, TACIT_NOSPEC_TYPE, &address);
    return type == 0 ? "UC" : type == 6 ? "WB" : "unknown";
}

/* A masked program keeps the distance from a byte to its mask at %fs:0xe8. */
static void report(const char *who, const char *name, const volatile void *place) {
    uintptr_t distance = 0;
    if (is_masked) __asm__("mov %%fs:0xe8, %0" : "=r"(distance));
    const char *type = type_at((uintptr_t)place);
    printf("%s %s %s\n", who, name, strcmp(type, type_at((uintptr_t)place + distance)) ? "unlike its mask" : type);
}

/* The buffer lies on pages into which the stack has only now grown. */
static void *report_all(void *who) {
    uint8_t stack[1 << 20];
    for (const char *const *name = place_names; *name; name++) {
#ifdef IS_STATIC
        if (!strcmp(*name, "library")) continue;
#endif
        uint8_t *place = copy_to_place(*name, key, stack);
        CHECK(digest(place, PLACE_BYTES) == digest(key, PLACE_BYTES));
        report(who, *name, place);
    }
    report(who, "public-static", fill(public_data + 4096, 1, 1));
    report(who, "public-heap", fill(malloc(1), 1, 1));
    return NULL;
}

static int refusal(void *start, size_t length) {
    struct tacit_nospec_range range = {(uintptr_t)start, length};
    return ioctl(device, TACIT_NOSPEC_MARK, &range) ? errno : 0;
}

static void check_refusals(void) {
    char *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    char *own = mmap(NULL, 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(refusal(shared, 4096) == EINVAL && refusal(own, 4096) == EINVAL);
    CHECK(refusal(own + 1, 4096) == EINVAL && refusal(own, 0) == EINVAL && refusal(own, -4096) == EINVAL);
    CHECK(refusal((void *)4096, 4096) == ENOMEM);
    CHECK(ioctl(device, TACIT_NOSPEC_MARK, NULL) < 0 && errno == EFAULT);
}

int main(int argc, char **argv) {
    start(2, argv);
    is_masked = argc > 2;
    device = open("/dev/" TACIT_NOSPEC_NAME, O_RDWR);
    report_all("first");
    /* The child's pages are copies, and the parent must not see what it writes to them. */
    uint8_t *block = copy_to_place("heap", key, NULL);
    if (fork() == 0) fill(block, 0, PLACE_BYTES), report_all("child"), exit(0);
    CHECK(wait(NULL) > 0 && digest(block, PLACE_BYTES) == digest(key, PLACE_BYTES));
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, report_all, "second") && !pthread_join(thread, NULL));
    if (device >= 0 && !is_masked && !strcmp(type_at((uintptr_t)key), "WB")) check_refusals();
    return 0;
}
