/* The two OpenSSL measurements of the ConTExT paper. See ../workloads/driver.h for the arguments. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include "../workloads/driver.h"

#include <openssl/evp.h>
#include <openssl/rsa.h>

static RSA *private_key;
static EVP_CIPHER_CTX *encryption, *decryption;

static void rsa(void) {
    CHECK(RSA_private_encrypt(32, message, output, private_key, RSA_PKCS1_PADDING) > 0);
}

/* The first use computes the blinding and the Montgomery constants. */
static void rsa_setup(void) {
    const uint8_t *encoded = key;
    CHECK(private_key = d2i_RSAPrivateKey(NULL, &encoded, (long)key_len));
    CHECK(RSA_private_encrypt(32, message, output, private_key, RSA_PKCS1_PADDING) > 0);
}

static void aes_setup(void) {
    CHECK((encryption = EVP_CIPHER_CTX_new()) && (decryption = EVP_CIPHER_CTX_new()));
    CHECK(EVP_EncryptInit_ex(encryption, EVP_aes_128_cbc(), NULL, NULL, NULL));
    CHECK(EVP_DecryptInit_ex(decryption, EVP_aes_128_cbc(), NULL, NULL, NULL));
}

/* Encrypts and decrypts one block, with the key set anew. */
static void aes(void) {
    static const uint8_t iv[16];
    int bytes, last;
    CHECK(EVP_EncryptInit_ex(encryption, NULL, NULL, key, iv));
    CHECK(EVP_EncryptUpdate(encryption, output, &bytes, message, 16));
    CHECK(EVP_EncryptFinal_ex(encryption, output + bytes, &last));
    CHECK(EVP_DecryptInit_ex(decryption, NULL, NULL, key, iv));
    CHECK(EVP_DecryptUpdate(decryption, output + 32, &bytes, output, bytes + last));
    CHECK(EVP_DecryptFinal_ex(decryption, output + 32 + bytes, &last));
}

int main(int argc, char **argv) {
    static const struct primitive table[] = {{"rsa", rsa_setup, rsa, 0}, {"aes", aes_setup, aes, 0}, {0}};
    return drive(argc, argv, table);
}
