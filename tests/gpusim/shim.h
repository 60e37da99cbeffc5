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
using std::isfinite, std::max, std::min;

// As a card computes it, which rounds differently from powf.
#define __powf(base, exponent) exp2f((exponent) * log2f(base))
#define rsqrtf(value) (1 / sqrtf(value))

#define NOT_SHARED __attribute__((section(".data")))
// The scheduler would spend most of its time telling the race finder about itself.
#define UNWATCHED __attribute__((no_sanitize("thread")))

NOT_SHARED static uint3 threadIdx, blockIdx;
NOT_SHARED static dim3 blockDim, gridDim;

namespace simulator {

// From shared_memory.cpp.
extern unsigned current;
extern bool has_raced;
void start_block();
void pass_barrier();

constexpr unsigned MAX_THREADS = 1024, WARP = 32;
constexpr size_t STACK_BYTES = 65536 + 320;  // not a power of two, or all stacks would share cache sets

#ifdef __x86_64__
// swapcontext makes a system call, and is tens of times slower.
using Context = void*;

__attribute__((naked, noipa, no_sanitize("address", "undefined", "thread"))) static void switch_context(
    Context*, Context*
) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov (%rsi), %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

UNWATCHED static void make_context(Context* context, char* stack, void (*entry)()) {
    void** frame = reinterpret_cast<void**>(stack + STACK_BYTES) - 8;
    frame[6] = reinterpret_cast<void*>(entry);  // the return address, above the six saved registers
    *context = frame;
}
#else
using Context = ucontext_t;

static void switch_context(Context* from, Context* to) { swapcontext(from, to); }

UNWATCHED static void make_context(Context* context, char* stack, void (*entry)()) {
    getcontext(context);
    context->uc_stack = {stack, 0, STACK_BYTES};
    makecontext(context, entry, 0);
}
#endif

enum class State { READY, AT_BLOCK_BARRIER, AT_WARP_BARRIER, FINISHED };

enum Outcome { FINE, DEADLOCK, RACE };

// On the heap, since they would swell the library's file.
struct Fibers {
    Context contexts[MAX_THREADS];
    State states[MAX_THREADS];
    float shuffled[2][MAX_THREADS];
    unsigned char shuffles[MAX_THREADS];
    alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
};

NOT_SHARED static Fibers* fibers;
NOT_SHARED static Context scheduler;
NOT_SHARED static void (*body)(void**);
NOT_SHARED static void** arguments;

UNWATCHED static void select(unsigned thread) {
    current = thread;
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / (blockDim.x * blockDim.y)};
}

UNWATCHED static void pause(State state) {
    fibers->states[current] = state;
    switch_context(&fibers->contexts[current], &scheduler);
}

UNWATCHED static void run_fiber() {
    body(arguments);
    pause(State::FINISHED);
}

// Stricter than a GPU: a thread that has returned does not count as having arrived.
UNWATCHED static bool release_if_all_arrived(unsigned first, unsigned end, State barrier) {
    for (unsigned thread = first; thread < end; thread++)
        if (fibers->states[thread] != barrier) return false;
    for (unsigned thread = first; thread < end; thread++) fibers->states[thread] = State::READY;
    return true;
}

UNWATCHED static bool run_block_as_fibers(unsigned threads, bool reverse) {
    if (!fibers)
        fibers = static_cast<Fibers*>(
            mmap(nullptr, sizeof(Fibers), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    for (unsigned thread = 0; thread < threads; thread++) {
        make_context(&fibers->contexts[thread], fibers->stacks[thread], run_fiber);
        fibers->states[thread] = State::READY;
        fibers->shuffles[thread] = 0;
    }
    // Each warp runs as far as it can before the next starts.
    const unsigned warps = (threads + WARP - 1) / WARP;
    do {
        pass_barrier();
        for (unsigned turn = 0; turn < warps; turn++) {
            const unsigned first = WARP * (reverse ? warps - 1 - turn : turn), end = first + WARP < threads ? first + WARP : threads;
            do {
                for (unsigned lane = first; lane < end; lane++) {
                    select(reverse ? first + end - 1 - lane : lane);
                    if (fibers->states[current] == State::READY) switch_context(&scheduler, &fibers->contexts[current]);
                }
            } while (release_if_all_arrived(first, end, State::AT_WARP_BARRIER));
        }
    } while (release_if_all_arrived(0, threads, State::AT_BLOCK_BARRIER));
    return release_if_all_arrived(0, threads, State::FINISHED);
}

static Outcome launch(void (*kernel)(void**), const unsigned* sizes, void** values, bool has_barriers, bool reverse) {
    gridDim = dim3(sizes[0], sizes[1], sizes[2]);
    blockDim = dim3(sizes[3], sizes[4], sizes[5]);
    body = kernel;
    arguments = values;
    has_raced = false;
    const unsigned blocks = sizes[0] * sizes[1] * sizes[2], threads = sizes[3] * sizes[4] * sizes[5];
    for (unsigned turn = 0; turn < blocks; turn++) {
        const unsigned block = reverse ? blocks - 1 - turn : turn;
        blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / (gridDim.x * gridDim.y)};
#ifdef __SANITIZE_THREAD__
        start_block();
#endif
        if (has_barriers) {
            if (!run_block_as_fibers(threads, reverse)) return DEADLOCK;
            continue;
        }
        for (unsigned thread = 0; thread < threads; thread++) {
            select(reverse ? threads - 1 - thread : thread);
            kernel(values);
        }
    }
    return has_raced ? RACE : FINE;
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

// A lane that names one outside its warp gets its own value back.
UNWATCHED static float shuffle(unsigned, float value, int lane) {
    using namespace simulator;
    float* offered = fibers->shuffled[fibers->shuffles[current]++ % 2];  // the last one's may still be being read
    offered[current] = value;
    pause(State::AT_WARP_BARRIER);
    return unsigned(lane) < WARP ? offered[current / WARP * WARP + lane] : value;
}

#define LANE int(simulator::current % simulator::WARP)
static float __shfl_xor_sync(unsigned mask, float value, int bits) { return shuffle(mask, value, LANE ^ bits); }
static float __shfl_up_sync(unsigned mask, float value, int by) { return shuffle(mask, value, LANE - by); }
static float __shfl_down_sync(unsigned mask, float value, int by) { return shuffle(mask, value, LANE + by); }
#undef LANE

static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

#define EXPORT(kernel)                                                                                   \
    extern "C" __attribute__((visibility("default"))) int run_##kernel(                                  \
        const unsigned* sizes, void** values, int has_barriers, int reverse) {                           \
        return simulator::launch([](void** v) { simulator::call(kernel, v); }, sizes, values, has_barriers, reverse); \
    }
