/* One scenario: it sets up memory, lets two sides race on it, and prints what they found. The generator
 * includes this once for each scenario, after defining the names that the last lines undefine. */
#include "patterns.h"

static struct findings OWN(play_peer)(void *shared, long steps) { return OWN(play)(shared, 1, steps); }

/* Makes all of it zero. */
INLINE void OWN(set_up)(struct OWN(shared) *shared) {
    struct OWN(shared) zeros;
    if (HELD_KEY) fill_with_secrets(&zeros, sizeof zeros);
    memset(&zeros, 0, sizeof zeros);
    /* Keeps the compiler from turning a copy into a fill. */
    __asm__ volatile("" : : "r"(&zeros) : "memory");
    switch (SETUP) {
    case MEMSET: memset(shared, 0, sizeof *shared); break;
    case LIBRARY_MEMSET: fill(shared, 0, sizeof *shared); break;
    case MEMCPY: memcpy(shared, &zeros, sizeof *shared); break;
    case LIBRARY_MEMCPY: copy(shared, &zeros, sizeof *shared); break;
    case ASSIGN_STRUCT: *shared = (struct OWN(shared)){0}; break;
    case ASSIGN_FIELDS: {
        volatile struct OWN(shared) *fields = shared;
        fields->first = 0, fields->second = 0, fields->secret_of_side_0 = 0, fields->secret_of_side_1 = 0;
        fields->wide = 0, fields->real = 0, fields->guarded = 0;
        break;
    }
    }
}

static void OWN(run)(long steps) {
    static struct OWN(shared) in_data;
    struct OWN(shared) on_stack, *shared;
    if (MOMENT == AFTER_A_THREAD) run_a_thread();
    if (PLACE == STACK) shared = &on_stack;
    else if (PLACE == STATIC) shared = &in_data;
    else if (PLACE == HEAP) shared = malloc(sizeof *shared);
    else shared = map_memory(sizeof *shared, PLACE);
    if (HELD_KEY) fill_with_secrets(shared, sizeof *shared);
    if (HELD_KEY && PLACE == HEAP) free(shared), shared = malloc(sizeof *shared);

    struct peer_side peer = {.play = OWN(play_peer), .shared = shared, .steps = steps};
    if (MOMENT == WHILE_PEER_WAITS) start_peer(&peer, PEER), OWN(set_up)(shared);
    else OWN(set_up)(shared), start_peer(&peer, PEER);
    release_peer(&peer);
    struct findings own = OWN(play)(shared, 0, steps), other = finish_peer(&peer, PEER);

    if (PATTERN == FLAG) shared->first = 0;
    if (PATTERN == EXCHANGE) shared->second += shared->first, shared->first = 0;
    printf("%lu impossible values\n", own.impossible + other.impossible);
    printf("words %lx %lx %lx %.1f\n", (uint64_t)shared->first, (uint64_t)shared->second, (uint64_t)shared->wide,
           shared->real);
    printf("secrets %lx %lx %lx %lx\n", other.sum, shared->guarded, (uint64_t)shared->secret_of_side_0,
           (uint64_t)shared->secret_of_side_1);
}

#undef NUMBER
#undef PATTERN
#undef WORD
#undef LOAD_ORDER
#undef STORE_ORDER
#undef PLACE
#undef PEER
#undef SETUP
#undef MOMENT
#undef HELD_KEY
#undef SECRET_NEIGHBOURS
