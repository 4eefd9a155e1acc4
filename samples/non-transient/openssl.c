/* The two OpenSSL measurements of the ConTExT paper. See ../workloads/driver.h for the arguments. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include "../workloads/driver.h"

#include <openssl/evp.h>
#include <openssl/rsa.h>

static const uint8_t zeros[512];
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

/* The paper's RSA is an encryption. */
static void rsa_public(void) {
    CHECK(RSA_public_encrypt(RSA_size(private_key), message, output, private_key, RSA_NO_PADDING) > 0);
}

static void aes_setup(void) {
    CHECK((encryption = EVP_CIPHER_CTX_new()) && (decryption = EVP_CIPHER_CTX_new()));
    CHECK(EVP_EncryptInit_ex(encryption, EVP_aes_128_cbc(), NULL, NULL, NULL));
    CHECK(EVP_DecryptInit_ex(decryption, EVP_aes_128_cbc(), NULL, NULL, NULL));
}

/* Encrypts and decrypts one block, with the key set anew. */
static void aes(void) {
    int bytes, last;
    CHECK(EVP_EncryptInit_ex(encryption, NULL, NULL, key, zeros));
    CHECK(EVP_EncryptUpdate(encryption, output, &bytes, message, 16));
    CHECK(EVP_EncryptFinal_ex(encryption, output + bytes, &last));
    CHECK(EVP_DecryptInit_ex(decryption, NULL, NULL, key, zeros));
    CHECK(EVP_DecryptUpdate(decryption, output + 32, &bytes, output, bytes + last));
    CHECK(EVP_DecryptFinal_ex(decryption, output + 32 + bytes, &last));
}

static void keyed_setup(void) {
    aes_setup();
    aes();
    CHECK(EVP_EncryptInit_ex(encryption, NULL, NULL, key, zeros) && EVP_CIPHER_CTX_set_padding(encryption, 0));
    CHECK(EVP_DecryptInit_ex(decryption, NULL, NULL, key, zeros) && EVP_CIPHER_CTX_set_padding(decryption, 0));
}

/* The same, with the key set beforehand. The paper does not say which it timed. */
static void keyed(void) {
    int bytes;
    CHECK(EVP_EncryptUpdate(encryption, output, &bytes, message, 16));
    CHECK(EVP_DecryptUpdate(decryption, output + 32, &bytes, output, 16));
}

int main(int argc, char **argv) {
    static const struct primitive table[] = {{"rsa", rsa_setup, rsa, 0}, {"rsa-public", rsa_setup, rsa_public, 0},
                                             {"aes", aes_setup, aes, 0}, {"keyed", keyed_setup, keyed, 0}, {0}};
    return drive(argc, argv, table);
}
