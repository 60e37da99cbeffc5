// Runs CUDA C++ on the host. Blocks take turns; where there are barriers, a block's threads are fibers.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include <sys/mman.h>
#include <ucontext.h>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector_functions.h>

#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)
#define __powf powf
using std::isfinite, std::max, std::min;

static uint3 threadIdx, blockIdx;
static dim3 blockDim, gridDim;

namespace simulator {

constexpr unsigned MAX_THREADS = 1024, WARP = 32;
constexpr size_t STACK_BYTES = 65536 + 320;  // not a power of two, or all stacks would share cache sets

#ifdef __x86_64__
// swapcontext makes a system call, and is tens of times slower.
using Context = void*;

__attribute__((naked, noipa, no_sanitize("address", "undefined"))) static void switch_context(Context*, Context*) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov (%rsi), %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static void make_context(Context* context, char* stack, void (*entry)()) {
    void** frame = reinterpret_cast<void**>(stack + STACK_BYTES) - 8;
    frame[6] = reinterpret_cast<void*>(entry);  // the return address, above the six saved registers
    *context = frame;
}
#else
using Context = ucontext_t;

static void switch_context(Context* from, Context* to) { swapcontext(from, to); }

static void make_context(Context* context, char* stack, void (*entry)()) {
    getcontext(context);
    context->uc_stack = {stack, 0, STACK_BYTES};
    makecontext(context, entry, 0);
}
#endif

enum class State { READY, AT_BLOCK_BARRIER, AT_WARP_BARRIER, FINISHED };

static Context scheduler, fibers[MAX_THREADS];
static State states[MAX_THREADS];
static float shuffled[MAX_THREADS];
static unsigned current;
static void (*body)(void**);
static void** arguments;

static void select(unsigned thread) {
    current = thread;
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / (blockDim.x * blockDim.y)};
}

static void pause(State state) {
    states[current] = state;
    switch_context(&fibers[current], &scheduler);
}

static void run_fiber() {
    body(arguments);
    pause(State::FINISHED);
}

// Stricter than a GPU: a thread that has returned does not count as having arrived.
static bool release_if_all_arrived(unsigned first, unsigned end, State barrier) {
    if (!std::all_of(states + first, states + end, [=](State state) { return state == barrier; })) return false;
    std::fill(states + first, states + end, State::READY);
    return true;
}

static bool run_block_as_fibers(unsigned threads, bool reverse) {
    static char* stacks = static_cast<char*>(
        mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    for (unsigned thread = 0; thread < threads; thread++) {
        make_context(&fibers[thread], stacks + thread * STACK_BYTES, run_fiber);
        states[thread] = State::READY;
    }
    // Each warp runs as far as it can before the next starts, so a missing __syncthreads changes the result.
    const unsigned warps = (threads + WARP - 1) / WARP;
    do {
        for (unsigned turn = 0; turn < warps; turn++) {
            const unsigned first = WARP * (reverse ? warps - 1 - turn : turn), end = min(first + WARP, threads);
            do {
                for (unsigned lane = first; lane < end; lane++) {
                    select(reverse ? first + end - 1 - lane : lane);
                    if (states[current] == State::READY) switch_context(&scheduler, &fibers[current]);
                }
            } while (release_if_all_arrived(first, end, State::AT_WARP_BARRIER));
        }
    } while (release_if_all_arrived(0, threads, State::AT_BLOCK_BARRIER));
    return release_if_all_arrived(0, threads, State::FINISHED);
}

static bool launch(void (*kernel)(void**), const unsigned* sizes, void** values, bool has_barriers, bool reverse) {
    gridDim = dim3(sizes[0], sizes[1], sizes[2]);
    blockDim = dim3(sizes[3], sizes[4], sizes[5]);
    body = kernel;
    arguments = values;
    const unsigned blocks = sizes[0] * sizes[1] * sizes[2], threads = sizes[3] * sizes[4] * sizes[5];
    for (unsigned turn = 0; turn < blocks; turn++) {
        const unsigned block = reverse ? blocks - 1 - turn : turn;
        blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / (gridDim.x * gridDim.y)};
        if (has_barriers) {
            if (!run_block_as_fibers(threads, reverse)) return false;
            continue;
        }
        for (unsigned thread = 0; thread < threads; thread++) {
            select(reverse ? threads - 1 - thread : thread);
            kernel(values);
        }
    }
    return true;
}

// As cuLaunchKernel does, read each argument from its address as the type that the kernel declares.
template <class... Types, size_t... I>
void unpack(void (*kernel)(Types...), void** values, std::index_sequence<I...>) {
    kernel(*static_cast<Types*>(values[I])...);
}

template <class... Types>
void call(void (*kernel)(Types...), void** values) {
    unpack(kernel, values, std::index_sequence_for<Types...>{});
}

}  // namespace simulator

static void __syncthreads() { simulator::pause(simulator::State::AT_BLOCK_BARRIER); }

static float __shfl_xor_sync(unsigned, float value, int lane_mask) {
    using namespace simulator;
    shuffled[current] = value;
    pause(State::AT_WARP_BARRIER);
    value = shuffled[current ^ lane_mask];
    pause(State::AT_WARP_BARRIER);
    return value;
}

static float __int_as_float(int bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#define EXPORT(kernel)                                                                                   \
    extern "C" __attribute__((visibility("default"))) int run_##kernel(                                  \
        const unsigned* sizes, void** values, int has_barriers, int reverse) {                           \
        return simulator::launch([](void** v) { simulator::call(kernel, v); }, sizes, values, has_barriers, reverse); \
    }
