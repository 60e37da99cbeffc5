// Finds races in shared memory, whatever the values. With -fsanitize=thread, g++ reports each of a kernel's loads
// and stores to the functions below, which stand in for that sanitizer's library.
#include <cstddef>
#include <cstdlib>
#include <cstring>

// The shim keeps its own variables out of the module's .bss section, which leaves the `__shared__` arrays.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
#define NOT_SHARED __attribute__((section(".data")))

namespace simulator {

constexpr unsigned short NOBODY = 0xffff, SEVERAL = 0xfffe;

// Who has touched a byte since the block's last barrier.
struct Visitors {
    unsigned long phase;
    unsigned short writer, reader;
};

NOT_SHARED unsigned current;
NOT_SHARED bool has_raced;
NOT_SHARED static unsigned long phase;
NOT_SHARED static Visitors* visitors;

void pass_barrier() { phase++; }

// A block finds NaNs in its shared memory, and not what the block before it left.
void start_block() {
    if (!visitors) visitors = static_cast<Visitors*>(calloc(_end - __bss_start, sizeof(Visitors)));
    memset(__bss_start, 0xff, _end - __bss_start);
    pass_barrier();
}

// Two threads race even within a warp, whose threads need not keep step.
static inline void visit(const void* address, size_t size, bool writes) {
    const size_t first = static_cast<const char*>(address) - __bss_start, shared_bytes = _end - __bss_start;
    for (size_t byte = first; byte < shared_bytes && byte < first + size; byte++) {
        Visitors& earlier = visitors[byte];
        if (earlier.phase != phase) earlier = {phase, NOBODY, NOBODY};
        const auto is_other = [](unsigned short thread) { return thread != NOBODY && thread != current; };
        has_raced |= is_other(earlier.writer) || (writes && is_other(earlier.reader));
        if (writes) earlier.writer = current;
        else earlier.reader = is_other(earlier.reader) ? SEVERAL : current;
    }
}

}  // namespace simulator

#define HOOKS(size)                                                                   \
    void __tsan_read##size(void* address) { simulator::visit(address, size, false); } \
    void __tsan_write##size(void* address) { simulator::visit(address, size, true); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, size_t size) { simulator::visit(address, size, false); }
void __tsan_write_range(void* address, size_t size) { simulator::visit(address, size, true); }
void __tsan_init() {}
}
