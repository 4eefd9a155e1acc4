/* The calls that change what is mapped, or the files behind it. */
#pragma once
#include "arena.h"
#include <sys/wait.h>

enum { ON_DISK, IN_MEMORY, FILES, FILE_PAGES = 12 };

static int mapped_files[FILES];
static uint8_t *break_start;

/* Pages with one label lie in one mapping; 0 marks a hole. Whether the kernel merges neighbouring mappings
 * is up to it, so `remap` keeps within a label. */
static uint64_t labels[PAGES], last_label;

static void label(struct range range, uint64_t value) {
    for (size_t i = 0; i < range.count; i++) labels[range.first + i] = value;
}

/* For a call that may split mappings at the ends of its range. */
static void split_labels(struct range range) {
    uint64_t previous = 0;
    for (size_t page = range.first; page < range.first + range.count; page++) {
        if (labels[page] != previous) previous = labels[page], last_label++;
        if (labels[page]) labels[page] = last_label;
    }
}

static int open_nameless_file(void) {
    char name[] = "calls-XXXXXX";
    int fd = mkstemp(name);
    CHECK(fd >= 0 && unlink(name) == 0);
    return fd;
}

static void open_mapped_files(void) {
    static uint8_t contents[FILE_PAGES * PAGE];
    for (size_t i = 0; i < sizeof contents; i++) contents[i] = i % 251;
    mapped_files[ON_DISK] = open_nameless_file(), mapped_files[IN_MEMORY] = memfd_create("calls", 0);
    for (int file = 0; file < FILES; file++)
        CHECK(write(mapped_files[file], contents, sizeof contents) == sizeof contents);
}

static void show_mapped_files(void) {
    static uint8_t contents[FILE_PAGES * PAGE];
    for (int file = 0; file < FILES; file++) {
        long len = pread(mapped_files[file], contents, sizeof contents, 0);
        CHECK(len >= 0);
        printf("file %d holds %ld bytes", file, len), show("", contents, len);
    }
}

static int pick_protection(void) { return below(5) ? PROT_READ | PROT_WRITE : ONE_OF(PROT_READ, PROT_NONE); }

static uint8_t *map(uint8_t *address, size_t pages, int protection) {
    int flags = ONE_OF(MAP_PRIVATE, MAP_PRIVATE, MAP_SHARED) | (address ? MAP_FIXED : 0);
    flags |= ONE_OF(0, 0, MAP_POPULATE, MAP_NORESERVE);
    int file = ONE_OF(-1, -1, -1, ON_DISK, IN_MEMORY);
    size_t skipped = file < 0 ? 0 : below(FILE_PAGES - 3), len = pages * PAGE - ONE_OF(0, 0, 1, PAGE - 1);
    if (file < 0) flags |= MAP_ANONYMOUS;
    printf(" protection %d flags %#x file %d from page %zu", protection, flags, file, skipped);
    uint8_t *mapped = mmap(address, len, protection, flags, file < 0 ? -1 : mapped_files[file], skipped * PAGE);
    CHECK(report(mapped == MAP_FAILED ? -1 : 0) == 0 && (!address || mapped == address));
    return mapped;
}

static void map_fixed(void) {
    struct range range = pick_range();
    printf("mmap %zu+%zu", range.first, range.count);
    map(page_at(range.first), range.count, pick_protection());
    label(range, ++last_label);
}

static void move_into_arena(uint8_t *from, struct range to) {
    size_t len = to.count * PAGE;
    CHECK(mremap(from, len, len, MREMAP_MAYMOVE | MREMAP_FIXED, page_at(to.first)) == page_at(to.first));
    label(to, ++last_label);
}

static void map_anywhere(void) {
    struct range range = pick_range();
    printf("mmap anywhere, then move to %zu+%zu", range.first, range.count);
    move_into_arena(map(NULL, range.count, pick_protection()), range);
}

static void unmap(void) {
    struct range range = pick_range();
    printf("munmap %zu+%zu", range.first, range.count);
    CHECK(report(munmap(page_at(range.first), range.count * PAGE - ONE_OF(0, 1))) == 0);
    label(range, 0);
}

static void protect(void) {
    struct range range = pick_range();
    int protection = ONE_OF(PROT_READ | PROT_WRITE, PROT_READ | PROT_WRITE, PROT_READ, PROT_NONE);
    printf("mprotect %zu+%zu %d", range.first, range.count, protection);
    report(mprotect(page_at(range.first), range.count * PAGE, protection));
    split_labels(range);
}

static void advise(void) {
    struct range range = pick_range();
    int advice = ONE_OF(MADV_DONTNEED, MADV_DONTNEED, MADV_REMOVE, MADV_DONTFORK, MADV_DOFORK, MADV_WIPEONFORK,
                        MADV_KEEPONFORK);
    printf("madvise %zu+%zu %d", range.first, range.count, advice);
    report(madvise(page_at(range.first), range.count * PAGE, advice));
    split_labels(range);
}

static bool overlap(struct range a, struct range b) {
    return a.first < b.first + b.count && b.first < a.first + a.count;
}

static void remap(void) {
    enum { MOVE = MREMAP_MAYMOVE, MOVE_TO = MREMAP_MAYMOVE | MREMAP_FIXED };
    struct range from = pick_range(), to = pick_range();
    int flags = ONE_OF(0, MOVE, MOVE, MOVE_TO, MOVE_TO, MOVE | MREMAP_DONTUNMAP, MOVE_TO | MREMAP_DONTUNMAP);
    size_t alike = 1;
    while (alike < from.count && labels[from.first + alike] == labels[from.first]) alike++;
    from.count = alike;
    if (flags & MREMAP_DONTUNMAP) from.count = to.count = to.count < alike ? to.count : alike;
    if (!labels[from.first] || overlap(from, to)) return;
    /* An old size of 0 asks for a second view of a shared mapping. */
    if (flags == MOVE && below(4) == 0) from.count = 0;

    printf("mremap %zu+%zu to %zu+%zu flags %d", from.first, from.count, to.first, to.count, flags);
    uint8_t *old = page_at(from.first), *wanted = flags & MREMAP_FIXED ? page_at(to.first) : NULL;
    uint8_t *new = mremap(old, from.count * PAGE, to.count * PAGE, flags, wanted);
    if (report(new == MAP_FAILED ? -1 : 0) < 0) {
        /* Some kernels have cleared the destination by the time that they fail. */
        if (wanted) CHECK(munmap(wanted, to.count * PAGE) == 0), label(to, 0);
        return;
    }
    label(from, flags & MREMAP_DONTUNMAP ? ++last_label : 0);
    /* Whether a mapping that may move does so is not promised, so it goes to the same place either way. */
    if (wanted) CHECK(new == wanted), label(to, ++last_label);
    else if (flags == 0) CHECK(new == old), label((struct range){from.first, to.count}, ++last_label);
    else if (new == old && overlap((struct range){from.first, to.count}, to)) {
        uint8_t *aside = mmap(NULL, to.count * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(mremap(new, to.count * PAGE, to.count * PAGE, MOVE_TO, aside) == aside);
        move_into_arena(aside, to);
    } else move_into_arena(new, to);
}

static void align_break(void) {
    break_start = (uint8_t *)(((uintptr_t)sbrk(0) | (PAGE - 1)) + 1);
    CHECK(brk(break_start) == 0);
}

static void move_break(void) {
    size_t len = below(5 * PAGE), kept = below(len + 1);
    printf("brk %zu", len);
    /* The tracer emulates the break, and may refuse in training. */
    if (report(brk(break_start + len)) < 0) return;
    show("heap", break_start, len);
    derive(break_start + kept, len - kept, len);
}

/* The file on disk keeps to whole pages: writeback, whenever it comes, clears the rest of a last page. */
static void resize_file(void) {
    int file = below(FILES);
    size_t len = below(2) ? FILE_PAGES * PAGE : below(FILE_PAGES * PAGE);
    if (file == ON_DISK) len -= len % PAGE;
    printf("ftruncate file %d to %zu", file, len);
    report(ftruncate(mapped_files[file], len));
}

static void rewrite_file(void) {
    uint8_t bytes[300];
    int file = below(FILES);
    size_t size = lseek(mapped_files[file], 0, SEEK_END), len = below(sizeof bytes);
    if (size <= len) return;
    size_t offset = below(size - len);
    derive(bytes, len, offset);
    printf("pwrite file %d at %#zx+%zu", file, offset, len);
    report(pwrite(mapped_files[file], bytes, len, offset));
    show_mapped_files();
}

static void fork_child(void) {
    puts("fork");
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        show_pages(0, PAGES);
        for (int i = 0; i < 3; i++) store_secrets(), map_fixed();
        show_pages(0, PAGES);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status)) signal(WTERMSIG(status), SIG_DFL), raise(WTERMSIG(status));
    CHECK(status == 0);
    /* The parent must not repeat the child's choices, which would hide what the child stored. */
    random_state = ~random_state;
}
