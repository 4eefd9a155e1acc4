/* handshakes PORT COUNT: makes TLS connections to loopback, and checks each one's certificate and answer.
 * They alternate between TLS 1.3 and 1.2, and every fourth resumes an earlier session. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <string.h>
#include <unistd.h>

#define CHECK(ok) ((ok) ? (void)0 : (fprintf(stderr, "failed: %s\n", #ok), exit(1)))

int main(int argc, char **argv) {
    CHECK(argc == 3);
    struct sockaddr_in server = {AF_INET, htons((uint16_t)atoi(argv[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    SSL_CTX *context = SSL_CTX_new(TLS_client_method());
    CHECK(SSL_CTX_load_verify_file(context, "server.crt"));
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    SSL_SESSION *earlier = NULL;
    int count = atoi(argv[2]), resumed = 0;
    for (int i = 0; i < count; i++) {
        int fd = socket(AF_INET, SOCK_STREAM, 0), got = 0;
        CHECK(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
        CHECK(!connect(fd, (struct sockaddr *)&server, sizeof server));
        SSL *connection = SSL_new(context);
        SSL_set_max_proto_version(connection, i % 2 ? TLS1_2_VERSION : TLS1_3_VERSION);
        if (i % 4 == 3) SSL_set_session(connection, earlier);
        CHECK(SSL_set_fd(connection, fd) && SSL_connect(connection) == 1);
        resumed += SSL_session_reused(connection);

        char request[64], expected[64], answer[512] = {0};
        snprintf(expected, sizeof expected, "served /%d", i);
        CHECK(SSL_write(connection, request, snprintf(request, sizeof request, "GET /%d HTTP/1.0\r\n\r\n", i)) > 0);
        for (int more; (more = SSL_read(connection, answer + got, (int)sizeof answer - 1 - got)) > 0;) got += more;
        CHECK(strstr(answer, expected));
        if (i % 4 == 1) {
            SSL_SESSION_free(earlier);
            earlier = SSL_get1_session(connection);
        }
        SSL_shutdown(connection);
        SSL_free(connection);
        close(fd);
    }
    printf("%d handshakes, %d resumed\n", count, resumed);
}
