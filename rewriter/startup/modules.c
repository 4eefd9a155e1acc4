/* Finds the modules that the settings describe, marks their secret pages, and knows their call sites. */
#include "startup.h"

#include <link.h>
#include <string.h>

struct extent {
    uintptr_t base, start, end;
};

/* For each module of the settings; empty until it is loaded. */
static struct extent loaded[MOST_MODULES];
static struct extent loader;
static unsigned long long modules_added;

static bool is_loaded(const ElfW(Phdr) *segment, ElfW(Word) flag) {
    return segment->p_type == PT_LOAD && (segment->p_flags & flag);
}

static const ElfW(Phdr) *first_segment(const struct dl_phdr_info *file, ElfW(Word) flag) {
    static const ElfW(Phdr) none;
    for (int i = 0; i < file->dlpi_phnum; i++)
        if (is_loaded(&file->dlpi_phdr[i], flag)) return &file->dlpi_phdr[i];
    return &none;
}

static struct extent code_of(const struct dl_phdr_info *file) {
    struct extent code = {file->dlpi_addr, file->dlpi_addr + first_segment(file, PF_X)->p_vaddr, 0};
    for (const ElfW(Phdr) *it = file->dlpi_phdr; it < file->dlpi_phdr + file->dlpi_phnum; it++)
        if (is_loaded(it, PF_X)) code.end = code.base + it->p_vaddr + it->p_memsz;
    return code;
}

static void follow_module(const struct dl_phdr_info *file, uint32_t index) {
    const struct module *module = &settings.modules[index];
    const ElfW(Phdr) *data = first_segment(file, PF_W);
    const char *slash = strrchr(file->dlpi_name, '/');
    if (first_segment(file, PF_X)->p_memsz == module->code_bytes && data->p_vaddr == module->data_start &&
        data->p_memsz == module->data_bytes) {
        loaded[index] = code_of(file);
        for (uint32_t i = module->ranges.start; i < module->ranges.end; i++)
            mark(file->dlpi_addr + settings.ranges[i].start, settings.ranges[i].end - settings.ranges[i].start);
    } else if (module->ranges.start < module->ranges.end && slash && !strcmp(slash + 1, module->name)) {
        /* The library was upgraded, and its secrets may be anywhere in its data. */
        mark(file->dlpi_addr + data->p_vaddr, data->p_memsz);
    }
}

static int visit(struct dl_phdr_info *file, size_t size, void *added) {
    (void)size;
    *(unsigned long long *)added = file->dlpi_adds;
    if (file->dlpi_adds == modules_added) return 1;
    if (file->dlpi_addr == _r_debug.r_ldbase) loader = code_of(file);
    for (uint32_t index = 0; index < settings.module_count; index++) follow_module(file, index);
    for (const ElfW(Phdr) *it = file->dlpi_phdr; it < file->dlpi_phdr + file->dlpi_phnum; it++)
        if (it->p_type == PT_TLS && file->dlpi_tls_data && (settings.flags & MARKS_THREAD_STORAGE))
            mark((uintptr_t)file->dlpi_tls_data, it->p_memsz);
    return 0;
}

void follow_modules(void) {
    unsigned long long added = 0;
    dl_iterate_phdr(visit, &added);
    modules_added = added;
}

static bool contains(const struct extent *code, uintptr_t address) {
    return code->start <= address && address < code->end;
}

bool is_loader(uintptr_t address) { return contains(&loader, address); }

bool is_public_site(uintptr_t return_address) {
    for (uint32_t index = 0; index < settings.module_count; index++) {
        if (!contains(&loaded[index], return_address)) continue;
        uintptr_t site = return_address - loaded[index].base;
        struct slice left = settings.modules[index].public_sites;
        while (left.start < left.end) {
            uint32_t middle = left.start + (left.end - left.start) / 2;
            if (settings.public_sites[middle] == site) return true;
            if (settings.public_sites[middle] < site) left.start = middle + 1;
            else left.end = middle;
        }
    }
    return false;
}
