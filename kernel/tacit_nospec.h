/* How a program asks for memory that is not read transiently. */
#ifndef TACIT_NOSPEC_H
#define TACIT_NOSPEC_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define TACIT_NOSPEC_NAME "tacit_nospec"

struct tacit_nospec_range {
    __u64 start;
    __u64 length;
};

/* Makes the caller's private mappings in a range uncacheable, for good. The range may have holes,
 * but must not cut a mapping: madvise(MADV_RANDOM) on it first makes the cuts. */
#define TACIT_NOSPEC_MARK _IOW('T', 0xe0, struct tacit_nospec_range)

/* Takes an address, and returns the memory type of its present page, as the page attribute table
 * numbers them: 0 is uncacheable, and 6 write-back. */
#define TACIT_NOSPEC_TYPE _IOW('T', 0xe1, __u64)

#endif
