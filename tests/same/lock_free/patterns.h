/* What the two sides of a scenario do. `scenario.h` includes this once for each scenario, so that each has
 * code of its own. No atomic word ever holds a secret, but its neighbours and the data that it guards do. */

#define LOAD(word) __atomic_load_n(&shared->word, LOAD_ORDER)
#define STORE(word, value) __atomic_store_n(&shared->word, value, STORE_ORDER)
#define UPDATE(how, word, value) __atomic_##how(&shared->word, value, __ATOMIC_ACQ_REL)
#define SWAP_IF(word, expected, value) \
    __atomic_compare_exchange_n(&shared->word, expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)
#define EVERY_BYTE(byte) ((WORD)(0x0101010101010101u * (byte)))
#define TOP_BIT ((WORD)((WORD)1 << (8 * sizeof(WORD) - 1)))

struct OWN(shared) {
    WORD first, secret_of_side_0, second, secret_of_side_1;
    unsigned __int128 wide;
    double real;
    uint64_t guarded;
    WORD slots[SLOTS];
};

/* `held` is what a side keeps from one step to the next. */
INLINE void OWN(step)(struct OWN(shared) *shared, int side, long step, WORD *held, struct findings *found) {
    const WORD own_bit = side ? 1 : TOP_BIT, other_bit = side ? TOP_BIT : 1, turn = 2 * step + side;
    WORD seen;
    switch (PATTERN) {
    case FLAG:
        STORE(first, side ? EVERY_BYTE(0x55) : EVERY_BYTE(0xa3));
        seen = LOAD(first);
        found->impossible += seen != EVERY_BYTE(0x55) && seen != EVERY_BYTE(0xa3);
        break;
    case PROGRESS:
        if (side) STORE(second, LOAD(second) + 4), seen = LOAD(first);
        else STORE(first, LOAD(first) + 4), seen = LOAD(second);
        found->impossible += seen % 4 != 0 || (sizeof seen >= 4 && seen < *held);
        *held = seen;
        break;
    case HANDSHAKE:
    case FUTEX_HANDSHAKE:
        for (unsigned spins = 1; (seen = LOAD(first)) != turn; spins++) {
            found->impossible += seen != (WORD)(turn - 1);
            if (PATTERN == FUTEX_HANDSHAKE) futex(&shared->first, FUTEX_WAIT, PEER, seen);
            else if (spins % 512 == 0) sched_yield();
        }
        shared->guarded = shared->guarded * 31 + secret(step);
        STORE(first, turn + 1);
        if (PATTERN == FUTEX_HANDSHAKE) futex(&shared->first, FUTEX_WAKE, PEER, 1);
        break;
    case ADD_AND_SUBTRACT:
        if (side) UPDATE(fetch_sub, first, 4);
        else found->impossible += UPDATE(fetch_add, first, 12) % 4 != 0;
        found->impossible += LOAD(first) % 4 != 0;
        break;
    case SET_AND_CLEAR:
        UPDATE(fetch_or, first, own_bit);
        found->impossible += (LOAD(first) & ~other_bit) != own_bit;
        found->impossible += !(UPDATE(fetch_and, first, ~own_bit) & own_bit);
        break;
    case TOGGLE:
        UPDATE(fetch_xor, first, own_bit);
        found->impossible += (LOAD(first) & ~other_bit) != (step % 2 ? 0 : own_bit);
        break;
    case EXCHANGE:
        if (step == 0) *held = own_bit;
        *held = UPDATE(exchange_n, first, *held), seen = LOAD(first);
        found->impossible += ((*held | seen) & ~(own_bit | other_bit)) != 0;
        break;
    case COMPARE_AND_SWAP:
        seen = LOAD(first);
        do found->impossible += seen % 4 != 0;
        while (!SWAP_IF(first, &seen, seen + 4));
        break;
    case WIDE_SWAP:
        for (unsigned __int128 expected = 0, old;; expected = old) {
            old = __sync_val_compare_and_swap(&shared->wide, expected, expected + ((unsigned __int128)3 << 64 | 1));
            found->impossible += (uint64_t)(old >> 64) != 3 * (uint64_t)old;
            if (old == expected) break;
        }
        break;
    case DOUBLE: {
        double old, new;
        __atomic_load(&shared->real, &old, LOAD_ORDER);
        do found->impossible += !(old >= 0 && old < 1e9 && 2 * old == (long)(2 * old)), new = old + 0.5;
        while (!__atomic_compare_exchange(&shared->real, &old, &new, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE));
        break;
    }
    case QUEUE:
        if (side) {
            WAIT_UNTIL((seen = LOAD(first)) != (WORD)step);
            found->impossible += (WORD)(seen - step) > SLOTS;
            found->sum = found->sum * 31 + shared->slots[step % SLOTS];
            STORE(second, LOAD(second) + 1);
        } else {
            WAIT_UNTIL((seen = step - LOAD(second)) != SLOTS);
            found->impossible += seen > SLOTS;
            shared->slots[step % SLOTS] = secret(step);
            STORE(first, LOAD(first) + 1);
        }
        break;
    case EXCHANGE_LOCK:
        WAIT_UNTIL((seen = LOAD(first), found->impossible += seen > 1, !seen && !UPDATE(exchange_n, first, 1)));
        shared->guarded += secret(step);
        STORE(first, 0);
        break;
    case TICKET_LOCK:
        seen = UPDATE(fetch_add, first, 1);
        WAIT_UNTIL(LOAD(second) == seen);
        shared->guarded += secret(step);
        STORE(second, seen + 1);
        break;
    case FUTEX_LOCK:
        /* 0 is free, 1 is taken, and 2 is taken with a waiter. */
        seen = 0;
        if (!SWAP_IF(first, &seen, 1))
            while (UPDATE(exchange_n, first, 2) != 0) futex(&shared->first, FUTEX_WAIT, PEER, 2);
        found->impossible += seen > 2;
        shared->guarded += secret(step);
        if (UPDATE(fetch_sub, first, 1) != 1) STORE(first, 0), futex(&shared->first, FUTEX_WAKE, PEER, 1);
        break;
    }
}

INLINE struct findings OWN(play)(struct OWN(shared) *shared, int side, long steps) {
    struct findings found = {0, 0};
    WORD held = 0;
    volatile WORD *neighbour = side ? &shared->secret_of_side_1 : &shared->secret_of_side_0;
    for (long step = 0; step < steps; step++) {
        OWN(step)(shared, side, step, &held, &found);
        if (SECRET_NEIGHBOURS) *neighbour = *neighbour * 3 + secret(step);
    }
    /* Who ends with which token varies, but together with the word they hold each one once. */
    if (PATTERN == EXCHANGE) UPDATE(fetch_add, second, held);
    return found;
}
