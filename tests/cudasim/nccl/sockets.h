// Messages between the processes of one machine, over abstract Unix sockets. Threads read them as they come,
// so a transfer moves on while the host is busy, as on a GPU.
#pragma once
#include <cstdint>
#include <vector>

namespace sockets {
using Bytes = std::vector<char>;

// Returns once all `size` processes have called it with the same name.
void join(const char *name, int rank, int size);

// Messages from one rank with one tag are numbered from 0, in the order of sending. A dead peer just stays silent.
void send(int to, uint64_t tag, const Bytes &message);
struct Ticket {
    int from;
    uint64_t tag, number;
};
Ticket expect(int from, uint64_t tag); // the next message that nothing expects yet
Bytes receive(const Ticket &ticket);   // waits for it
} // namespace sockets
