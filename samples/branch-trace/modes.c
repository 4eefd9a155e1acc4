/* AES in counter mode, whose rounds depend on the key's size and whose blocks on the message's.
 *
 *   modes KEY_FILE KEY_BYTES MESSAGE_BYTES
 */
#include <bearssl/bearssl.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

static unsigned char key[32], nonce[12], message[4096];

__attribute__((noinline)) void encrypt_message(size_t key_bytes, size_t message_bytes) {
    br_aes_ct_ctr_keys schedule;
    br_aes_ct_ctr_init(&schedule, key, key_bytes);
    br_aes_ct_ctr_run(&schedule, nonce, 0, message, message_bytes);
}

int main(int argc, char **argv) {
    if (argc != 4 || read(open(argv[1], O_RDONLY), key, sizeof key) < 16) return 2;
    size_t message_bytes = strtoul(argv[3], NULL, 10) % sizeof message;
    encrypt_message(strtoul(argv[2], NULL, 10), message_bytes);
    return write(1, message, message_bytes) < 0;
}
