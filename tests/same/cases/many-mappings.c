// A program that uses up the mapping count gets as far as the original, or the stop names the setting.
//$ needs test "$(cat /proc/sys/vm/max_map_count)" -lt 2000000
//$ build; mask_all; if differ; then grep -q '^tacit:.*max_map_count' err || mismatch; fi
#include <stdio.h>
#include <sys/mman.h>
int main(void) {
    long most, made = 0;
    fscanf(fopen("/proc/sys/vm/max_map_count", "r"), "%ld", &most);
    while (made < most * 3 / 4 && mmap(0, 4096, made % 2 ? 3 : 1, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED) made++;
    printf("%ld\n", made);
}
