// What the forms of the response's backward pass share. A block is BLOCK_PACKS packs of channels by LANES threads,
// which stride over the maps.
// dx is (groups, images, HEIGHT, MARGIN + WIDTH + MARGIN, DX_CHANNELS) of type Gradient.
#include "neurons.cuh"
#include "sums.cuh"

constexpr int SPAN = PACK + 2 * RADIUS;

// Section 3.3. With b = a d^-beta: da = db d^-beta - 2 alpha beta a * (sum over the neighbours of db b / d).
// That takes two sums over neighbours. Either `a` and `db` come with halos for them, or `widen` adds one for each.
template <int A, int N, class Widen>
__device__ __forceinline__ Floats<PACK> unnormalise(
    const Floats<A>& a, const Floats<N>& db, Widen widen, float k, float alpha, float beta
) {
    const auto d = denominators(widen(a), k, alpha);
    Floats<N> steeper, shares;
#pragma unroll
    for (int i = 0; i < N; i++) {
        steeper[i] = db[i] * __powf(d[i], -beta - 1);
        shares[i] = steeper[i] * a[(A - N) / 2 + i];
    }
    const auto neighbours = neighbour_sums(widen(shares));
    Floats<PACK> da;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const int own = (N - PACK) / 2 + i;
        da[i] = RADIUS ? steeper[own] * d[own] - 2 * alpha * beta * a[(A - PACK) / 2 + i] * neighbours[i] : db[i];
    }
    return da;
}

// Section 3.1: back through the nonlinearity. `a` may have a halo.
template <int N>
__device__ __forceinline__ Floats<PACK> deactivate(const Floats<N>& a, Floats<PACK> gradient) {
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const float own = a[(N - PACK) / 2 + i];
        if (ACTIVATION == RELU && own <= 0) gradient[i] = 0;
        if (ACTIVATION == TANH) gradient[i] *= 1 - own * own;
    }
    return gradient;
}

__device__ __forceinline__ int place_in_dx(int images, int image, int y, int x, int channel) {
    const int line = (channel / DX_CHANNELS * images + image) * HEIGHT + y;
    return (line * (WIDTH + 2 * MARGIN) + MARGIN + x) * DX_CHANNELS + channel % DX_CHANNELS;
}

// The block's part of the bias's gradient. Every thread must call this.
__device__ __forceinline__ void store_bias_part(float* bias_parts, int channel, int pack, int lane, Floats<PACK> own) {
    if (!HAS_BIAS) return;
    own = sum_over_lanes<BLOCK_PACKS, LANES>(own, pack, lane);
    if (channel < CHANNELS && lane == 0) store(bias_parts + blockIdx.x * CHANNELS + channel, own);
}
