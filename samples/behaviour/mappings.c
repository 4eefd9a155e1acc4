// Mappings that move, are shared, or are dropped, all holding secrets.
// build: gcc -O2 $IN -o $OUT
// build: gcc -O2 -mavx2 -no-pie -fno-pie $IN -o $OUT
// harden: train
// harden: --level base --mask-all
// harden: --mask-all
#include "common.h"
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/wait.h>

enum { PAGE = 4096, WRITABLE = PROT_READ | PROT_WRITE };

/* Stores of every width, from several kinds of template. */
static NOINLINE void scribble(uint8_t *page) {
    derive(page, 512, 3);
    copy(page + 600, page, 300);
    copy(page + 1000, page, 3000);
    for (int i = 0; i < 8; i++) {
        ((volatile uint64_t *)page)[i] += ((uint64_t *)key)[i % 4];
        ((volatile uint32_t *)page)[20 + i] = key[i] * 77u;
        ((volatile uint16_t *)page)[70 + i] ^= key[i];
    }
    fill(page + 4000, 0, 90);
}

static uint8_t *map(size_t len, int flags, int fd) {
    uint8_t *start = mmap(NULL, len, WRITABLE, flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static void private_memory(void) {
    uint8_t *start = map(3 * PAGE, MAP_PRIVATE, -1);
    for (int i = 0; i < 3; i++) scribble(start + i * PAGE);
    mprotect(start + PAGE, PAGE, PROT_READ), mprotect(start + PAGE, PAGE, WRITABLE);
    CHECK((start = mremap(start, 3 * PAGE, 5000 * PAGE, MREMAP_MAYMOVE)) != MAP_FAILED);
    scribble(start + 4999 * PAGE);
    show("moved", start, 4 * PAGE);
    CHECK(mremap(start, 5000 * PAGE, 3 * PAGE, 0) == start && mremap(start, 3 * PAGE, 5000 * PAGE, 0) == start);
    show("regrown", start + 4999 * PAGE, PAGE);
    CHECK(!madvise(start, PAGE, MADV_DONTNEED));
    CHECK(mmap(start + PAGE, PAGE, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == start + PAGE);
    show("dropped", start, 3 * PAGE);
    CHECK(!madvise(start + 2 * PAGE, PAGE, MADV_WIPEONFORK));
    if (!fork()) show("wiped", start + 2 * PAGE, PAGE), _exit(0);
    wait(NULL);
    munmap(start, 5000 * PAGE);
    show("fresh", map(5000 * PAGE, MAP_PRIVATE, -1), 3 * PAGE);

    uint8_t *heap = sbrk(4 * PAGE);
    scribble(heap + 2 * PAGE);
    CHECK(sbrk(-4 * PAGE) != (void *)-1 && sbrk(4 * PAGE) == heap);
    show("heap", heap + 2 * PAGE, PAGE);
}

static void shared_with_child(const char *what, uint8_t *start) {
    scribble(start);
    atomic_long *count = (atomic_long *)(start + 8);
    pid_t child = fork();
    for (int i = 0; i < 20000; i++) ++*count;
    if (!child) scribble(start + PAGE), _exit(0);
    wait(NULL);
    show(what, start, 2 * PAGE);
}

static sigjmp_buf recovery;

static void recover(int signal) { siglongjmp(recovery, signal); }

/* Secret stores of each width, that start `before` bytes ahead of `boundary`. Those that fault must change nothing. */
static NOINLINE void store_across(uint8_t *boundary, int before) {
    typedef uint64_t word __attribute__((aligned(1), may_alias));
    typedef long long pair __attribute__((vector_size(16), aligned(1), may_alias));
    uint8_t *volatile to = boundary - before;
    volatile uint64_t secret = (((uint64_t *)key)[0] * ((uint64_t *)key)[1]) ^ ((uint64_t *)key)[2];
    if (!sigsetjmp(recovery, 1)) *(volatile uint8_t *)to = secret;
    if (!sigsetjmp(recovery, 1)) *(volatile word *)to = secret;
    if (!sigsetjmp(recovery, 1)) *(volatile pair *)to = (pair){secret, secret * 3};
}

/* A page that cannot be written, between two that can. All three hold secrets, and their masks share pages. */
static void guarded_page(const char *what, int flags) {
    uint8_t *start = map(4 * PAGE, flags, -1);
    for (int i = 0; i < 4; i++) derive(start + i * PAGE, PAGE, i);
    signal(SIGSEGV, recover);
    CHECK(!mprotect(start + PAGE, PAGE, PROT_READ));
    for (int before = -4; before <= 12; before += 4)
        store_across(start + PAGE, before), store_across(start + 2 * PAGE, before);
    signal(SIGSEGV, SIG_DFL);
    show(what, start, 4 * PAGE);
    CHECK(!madvise(start + 2 * PAGE, PAGE, flags == MAP_SHARED ? MADV_REMOVE : MADV_DONTNEED));
    if (!fork()) munmap(start + PAGE, PAGE), derive(start, PAGE, 9), _exit(0);
    wait(NULL);
    show(what, start, 4 * PAGE);
}

/* A mapped file between two private pages, which can then have no writable masks at their ends. */
static void file_among_private_pages(int fd) {
    uint8_t *start = map(3 * PAGE, MAP_PRIVATE, -1);
    scribble(start), scribble(start + 2 * PAGE);
    CHECK(mmap(start + PAGE, PAGE, WRITABLE, MAP_SHARED | MAP_FIXED, fd, 0) == start + PAGE);
    derive(start + PAGE - 40, 80, 1), derive(start + 2 * PAGE - 40, 80, 2);
    store_across(start + PAGE, 4), store_across(start + 2 * PAGE, 4);
    CHECK(pread(fd, start + 2 * PAGE + 100, 50, 0) == 50);
    show("around a file", start, 3 * PAGE);
}

int main(int argc, char **argv) {
    static uint8_t plain[2 * PAGE];
    long rounds = start(argc, argv);
    scribble(plain);
    store_across(plain + PAGE, 4);
    if (rounds == 1) return 0;
    guarded_page("guarded", MAP_PRIVATE), guarded_page("guarded and shared", MAP_SHARED);
    private_memory();
    shared_with_child("anonymous", map(2 * PAGE, MAP_SHARED, -1));

    int fd = fileno(tmpfile());
    CHECK(!ftruncate(fd, 2 * PAGE));
    uint8_t *file = map(2 * PAGE, MAP_SHARED, fd);
    shared_with_child("file", file);
    CHECK(read(open(argv[1], O_RDONLY), file + 40, 32) == 32);
    CHECK(pread(fd, plain, sizeof plain, 0) == sizeof plain);
    show("as the file holds it", plain, sizeof plain);
    show("as a private mapping shows it", map(2 * PAGE, MAP_PRIVATE, fd), 2 * PAGE);

    file_among_private_pages(fd);

    int segment = shmget(IPC_PRIVATE, 2 * PAGE, 0600);
    uint8_t *first = shmat(segment, NULL, 0), *second = shmat(segment, NULL, SHM_RDONLY);
    shmctl(segment, IPC_RMID, NULL);
    scribble(first);
    show("attached twice", second, PAGE);
}
