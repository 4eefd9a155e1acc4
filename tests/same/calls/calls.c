/* Makes a random sequence of mapping and I/O calls, and prints a line for each: `calls KEY_FILE SEED`.
 * Places are printed as pages or offsets of the arena, so that the output depends on the arguments alone. */
#include "arena.h"
#include "mapping.h"
#include "transfer.h"

enum { STEPS = 300 };

static void (*const operations[])(void) = {
    map_fixed,   map_anywhere, unmap,       protect,       remap,
    advise,      move_break,   resize_file, rewrite_file,  fork_child,
    copy_within, use_file,     use_channel, show_one_range,
};
enum { OPERATIONS = sizeof operations / sizeof *operations };

int main(int argc, char **argv) {
    long seed = start(argc, argv);
    /* This also allocates the output buffer. Nothing calls malloc later, so the break is free to move. */
    printf("seed %ld\n", seed);
    random_state = seed;
    reserve_arena(), open_mapped_files(), align_break(), open_channels();

    /* A seed leaves out half of the operations, so that the others meet more often. */
    size_t left_out = below(1 << OPERATIONS);
    for (int i = 0; i < 12; i++) map_fixed(), store_secrets();
    for (int step = 0; step < STEPS;) {
        size_t chosen = below(OPERATIONS + 4);
        if (left_out >> chosen & 1) continue;
        if (chosen < OPERATIONS) operations[chosen]();
        else if (chosen == OPERATIONS) map_fixed();
        else store_secrets();
        if (++step % 25 == 0) show_pages(0, PAGES);
    }
    show_mapped_files();
    puts("done");
}
