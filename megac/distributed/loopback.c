/* Preloaded into mpiexec for a one-node job. MPICH's and Open MPI's listen on every interface, and neither has a
 * setting against it; here a bind to every interface becomes one to loopback. */
#include <netinet/in.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((visibility("default"))) int bind_to_loopback(int, const struct sockaddr *, socklen_t) __asm__("bind");

int bind_to_loopback(int socket, const struct sockaddr *address, socklen_t length) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } copy = {0};
    if (!address || length > sizeof copy)
        return (int)syscall(SYS_bind, socket, address, length);
    memcpy(&copy, address, length);
    if (copy.any.sa_family == AF_INET && copy.v4.sin_addr.s_addr == htonl(INADDR_ANY))
        copy.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (copy.any.sa_family == AF_INET6 && !memcmp(&copy.v6.sin6_addr, &in6addr_any, sizeof in6addr_any))
        copy.v6.sin6_addr = in6addr_loopback;
    return (int)syscall(SYS_bind, socket, &copy, length);
}
