/* Reports where memory comes to hold one of the values that the reader is looking for.
 * The stores of each block are noted as they run, and examined at its end. */
#include "client.h"

#define MAX_VALUES_BYTES (1 << 16)
#define MAX_STRING_BYTES (1ul << 30)

/* Each value is a two-byte length, then its bytes. */
static byte values[MAX_VALUES_BYTES];
static ssize_t values_bytes;
static bool occurs_in_a_value[256];
static size_t shortest = SIZE_MAX;

static size_t length_at(const byte *entry) { return entry[0] | entry[1] << 8; }

#define FOR_EACH_ENTRY(entry) \
    for (const byte *entry = values; entry < values + values_bytes; entry += 2 + length_at(entry))

void values_init(const char *path) {
    file_t file = dr_open_file(path, DR_FILE_READ);
    if (file == INVALID_FILE) return; /* executed after privileges were dropped */
    values_bytes = dr_read_file(file, values, sizeof values);
    dr_close_file(file);
    FOR_EACH_ENTRY(entry) {
        if (length_at(entry) < shortest) shortest = length_at(entry);
        for (size_t i = 0; i < length_at(entry); i++) occurs_in_a_value[entry[2 + i]] = true;
    }
}

static bool memory_holds(const byte *address, const byte *value, size_t length) {
    byte actual;
    for (size_t i = 0; i < length; i++)
        if (!dr_safe_read(address + i, 1, &actual, NULL) || actual != value[i]) return false;
    return true;
}

/* Reports the occurrences that include the byte at `address`. */
static void probe(struct thread *thread, const byte *address) {
    byte seen;
    if (!dr_safe_read(address, 1, &seen, NULL) || !occurs_in_a_value[seen]) return;
    uint64 index = 0;
    FOR_EACH_ENTRY(entry) {
        for (size_t i = 0; i < length_at(entry); i++)
            if (entry[2 + i] == seen && memory_holds(address - i, entry + 2, length_at(entry)))
                EMIT(thread, RECORD_VALUE, NULL, 0, index, (uint64)(address - i), length_at(entry));
        index++;
    }
}

/* An occurrence that overlaps the bytes includes the first, the last, or one of every `shortest`. */
void values_search(struct thread *thread, const byte *start, size_t bytes) {
    if (values_bytes <= 0 || bytes == 0) return;
    for (size_t offset = 0; offset < bytes - 1; offset += shortest) probe(thread, start + offset);
    probe(thread, start + bytes - 1);
}

/* For a value that is compiled in. Libraries are searched as the loader maps them. */
void values_search_program(struct thread *thread) {
    module_data_t *program = dr_get_main_module();
    for (uint i = 0; i < program->num_segments; i++)
        values_search(thread, program->segments[i].start, program->segments[i].end - program->segments[i].start);
    dr_free_module_data(program);
}

static void note_store(reg_t base, reg_t index, reg_t scale, reg_t displacement, reg_t bytes) {
    struct thread *thread = thread_of(dr_get_current_drcontext());
    if (thread->store_count < COUNT(thread->stores))
        thread->stores[thread->store_count++] =
            (struct store){(byte *)(base + index * scale + displacement), bytes};
}

static void note_string_store(reg_t start, reg_t count, reg_t element) {
    if (count < MAX_STRING_BYTES) note_store(start, 0, 0, 0, count * element);
}

static void examine_stores(void) {
    struct thread *thread = thread_of(dr_get_current_drcontext());
    for (uint i = 0; i < thread->store_count; i++)
        values_search(thread, thread->stores[i].start, thread->stores[i].bytes);
    thread->store_count = 0;
}

static opnd_t register_or_zero(reg_id_t reg) {
    return reg_is_gpr(reg) ? opnd_create_reg(reg) : OPND_CREATE_INTPTR(0);
}

static void insert_note(void *context, instrlist_t *block, instr_t *store, opnd_t target) {
    opnd_t bytes = OPND_CREATE_INTPTR(opnd_size_in_bytes(opnd_get_size(target)));
    bool has_registers = opnd_is_base_disp(target);
    opnd_t base = register_or_zero(has_registers ? opnd_get_base(target) : DR_REG_NULL);
    opnd_t index = register_or_zero(has_registers ? opnd_get_index(target) : DR_REG_NULL);
    ptr_int_t displacement = has_registers ? opnd_get_disp(target) : (ptr_int_t)opnd_get_addr(target);
    if (instr_is_rep_string_op(store))
        dr_insert_clean_call(context, block, store, note_string_store, false, 3, base,
                             opnd_create_reg(DR_REG_RCX), bytes);
    else
        dr_insert_clean_call(context, block, store, note_store, false, 5, base, index,
                             OPND_CREATE_INTPTR(has_registers ? opnd_get_scale(target) : 0),
                             OPND_CREATE_INTPTR(displacement), bytes);
}

/* Call this after the captures are in place: a report must follow a run that is complete. */
void values_instrument(void *context, instrlist_t *block) {
    if (values_bytes <= 0) return;
    bool has_stores = false;
    for (instr_t *next = instrlist_first_app(block); next; next = instr_get_next_app(next)) {
        for (int i = 0; i < instr_num_dsts(next) && !instr_is_call(next); i++) {
            opnd_t target = instr_get_dst(next, i);
            if (!opnd_is_memory_reference(target)) continue;
            insert_note(context, block, next, target);
            has_stores = true;
        }
    }
    instr_t *last = instrlist_last_app(block);
    bool leaves = instr_is_cti(last) || instr_is_syscall(last) || instr_is_interrupt(last);
    if (has_stores) dr_insert_clean_call(context, block, leaves ? last : NULL, examine_stores, false, 0);
}
