#include "sockets.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <cstdio>
#include <map>
#include <thread>

#include "tests/cudasim/memory.h"

namespace sockets {
namespace {

struct Header {
    uint64_t from, tag, bytes;
};

struct Inbox {
    uint64_t arrived, expected;
    std::map<uint64_t, Bytes> unread;
};

struct State {
    int rank;
    std::vector<int> outgoing;
    std::mutex mutex;
    std::condition_variable arrival;
    std::map<std::pair<int, uint64_t>, Inbox> inboxes; // by sender and tag
};
State &state = *new State(); // never destroyed: the threads outlive static destructors

template <class Move> bool move_all(size_t bytes, Move move) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t moved = move(done, bytes - done);
        if (moved == 0 || (moved < 0 && errno != EINTR))
            return false;
        done += std::max<ssize_t>(moved, 0);
    }
    return true;
}

bool read_all(int socket, void *to, size_t bytes) {
    return move_all(bytes, [&](size_t at, size_t n) { return read(socket, static_cast<char *>(to) + at, n); });
}

bool write_all(int socket, const void *from, size_t bytes) {
    const char *data = static_cast<const char *>(from);
    return move_all(bytes, [&](size_t at, size_t n) { return ::send(socket, data + at, n, MSG_NOSIGNAL); });
}

void read_messages(int socket) {
    for (Header header; read_all(socket, &header, sizeof header);) {
        Bytes message(header.bytes);
        if (!read_all(socket, message.data(), message.size()))
            return;
        std::lock_guard lock(state.mutex);
        Inbox &inbox = state.inboxes[{header.from, header.tag}];
        inbox.unread[inbox.arrived++] = std::move(message);
        state.arrival.notify_all();
    }
}

// Calls bind or connect on a new socket. Returns it, or -1.
int open_socket(int (*call)(int, const sockaddr *, socklen_t), const char *name, int rank) {
    sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.80s-%d", name, rank);
    const int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    return call(opened, reinterpret_cast<sockaddr *>(&address), sizeof address) ? close(opened), -1 : opened;
}

} // namespace

void join(const char *name, int rank, int size) {
    const int listener = open_socket(bind, name, rank);
    if (listener < 0 || listen(listener, size))
        cudasim::fail("NCCL's rank %d cannot listen: %s", rank, strerror(errno));
    state.rank = rank;
    state.outgoing.resize(size);
    for (int peer = 0; peer < size; peer++)
        while ((state.outgoing[peer] = open_socket(connect, name, peer)) < 0)
            usleep(10000);
    for (int accepted = 0; accepted < size;)
        if (const int incoming = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC); incoming >= 0)
            std::thread(read_messages, incoming).detach(), accepted++;
    close(listener);
}

void send(int to, uint64_t tag, const Bytes &message) {
    const Header header = {uint64_t(state.rank), tag, message.size()};
    if (write_all(state.outgoing[to], &header, sizeof header))
        write_all(state.outgoing[to], message.data(), message.size());
}

Ticket expect(int from, uint64_t tag) {
    std::lock_guard lock(state.mutex);
    return {from, tag, state.inboxes[{from, tag}].expected++};
}

Bytes receive(const Ticket &ticket) {
    std::unique_lock lock(state.mutex);
    Inbox &inbox = state.inboxes[{ticket.from, ticket.tag}];
    state.arrival.wait(lock, [&] { return inbox.arrived > ticket.number; });
    return std::move(inbox.unread.extract(ticket.number).mapped());
}

} // namespace sockets
