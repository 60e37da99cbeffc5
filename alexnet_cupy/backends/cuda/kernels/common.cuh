// Vectorised loads and stores: a thread moves a pack of several values at once.
// Arithmetic is in float, whatever type is stored.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

constexpr int THREADS = 256;

// N values in registers. Every index must be known once the loops are unrolled, or they spill to memory.
template <class T, int N>
struct Values {
    T at[N];
    __device__ T& operator[](int i) { return at[i]; }
    __device__ const T& operator[](int i) const { return at[i]; }
};

template <int N>
using Floats = Values<float, N>;

// The widest single load or store for that many bytes. The compiler would move 16-bit types one by one.
template <int BYTES> struct Word { using Type = uint4; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<4> { using Type = unsigned; };
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<1> { using Type = unsigned char; };

// N values in their stored form.
template <class T, int N>
struct Packed {
    using Type = typename Word<N * sizeof(T)>::Type;
    static constexpr int COUNT = N * sizeof(T) / sizeof(Type);
    Type at[COUNT];
};

// N is a power of two, and the address a multiple of N values or of 16 bytes.
template <int N, class T>
__device__ __forceinline__ Packed<T, N> load_packed(const T* from) {
    using W = Packed<T, N>;
    W words;
#pragma unroll
    for (int i = 0; i < W::COUNT; i++) words.at[i] = reinterpret_cast<const typename W::Type*>(from)[i];
    return words;
}

template <class As, class T, int N>
__device__ __forceinline__ Values<As, N> unpack(const Packed<T, N>& words) {
    T stored[N];
    memcpy(stored, &words, sizeof words);
    Values<As, N> values;
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = As(stored[i]);
    return values;
}

template <int N, class As = float, class T>
__device__ __forceinline__ Values<As, N> load(const T* from) { return unpack<As>(load_packed<N>(from)); }

template <class T, class From, int N>
__device__ __forceinline__ void store(T* to, const Values<From, N>& values) {
    using W = Packed<T, N>;
    T stored[N];
#pragma unroll
    for (int i = 0; i < N; i++) stored[i] = T(values[i]);
    W words;
    memcpy(&words, stored, sizeof words);
#pragma unroll
    for (int i = 0; i < W::COUNT; i++) reinterpret_cast<typename W::Type*>(to)[i] = words.at[i];
}

template <int N>
__device__ __forceinline__ void operator+=(Floats<N>& sum, const Floats<N>& more) {
#pragma unroll
    for (int i = 0; i < N; i++) sum[i] += more[i];
}

__device__ __forceinline__ unsigned thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Returns the index along the last axis of a flat index, and removes that axis from `flat`.
__device__ __forceinline__ int take_axis(unsigned& flat, unsigned length) {
    const unsigned place = flat % length;
    flat /= length;
    return place;
}

__device__ __forceinline__ bool within(int place, int length) { return unsigned(place) < unsigned(length); }
