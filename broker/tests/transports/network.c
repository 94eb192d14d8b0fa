// Preloaded into a broker. It knows the host broker.test and no other, and IPV6 says what becomes of
// that IP version: it is "missing" from the kernel, "disabled", or "crowded" on the first port tried.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static int ipv6_is(const char *state) { return strcmp(getenv("IPV6"), state) == 0; }

int socket(int family, int type, int protocol) {
    if (family == AF_INET6 && ipv6_is("missing")) return errno = EAFNOSUPPORT, -1;
    return syscall(SYS_socket, family, type, protocol);
}

int bind(int fd, const struct sockaddr *address, socklen_t len) {
    static int tries;
    if (address->sa_family == AF_INET6) {
        if (ipv6_is("disabled")) return errno = EADDRNOTAVAIL, -1;
        if (ipv6_is("crowded") && tries++ == 0) return errno = EADDRINUSE, -1;
    }
    return syscall(SYS_bind, fd, address, len);
}

int getaddrinfo(const char *host, const char *port, const struct addrinfo *hints, struct addrinfo **found) {
    if (strcmp(host, "broker.test") != 0) return EAI_NONAME;
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    const char *addresses[] = {"::1", "127.0.0.3", "127.0.0.2", "127.0.0.3"};
    for (int index = 0; index < 4; index++) {
        int error = real(addresses[index], port, hints, found);
        if (error) return error;
        found = &(*found)->ai_next;
    }
    return 0;
}
