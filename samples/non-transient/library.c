/* A library in whose data places.h puts a key. */
unsigned char in_library[4096] __attribute__((aligned(4096)));
