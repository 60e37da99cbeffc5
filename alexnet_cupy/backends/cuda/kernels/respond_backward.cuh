// What the forms of the response's backward pass share. A block is BLOCK_PACKS packs of channels by LANES threads,
// which stride over the maps.
#include "grouped.cuh"
#include "lrn.cuh"
#include "sums.cuh"

constexpr int SPAN = PACK + 2 * RADIUS;

// Section 3.1: back through the nonlinearity. `a` may have a halo.
template <int N>
__device__ __forceinline__ Floats<PACK> activate_backward(const Floats<N>& a, Floats<PACK> gradient) {
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const float own = a[(N - PACK) / 2 + i];
        if (ACTIVATION == RELU && own <= 0) gradient[i] = 0;
        if (ACTIVATION == TANH) gradient[i] *= 1 - own * own;
        if (ACTIVATION == SIGMOID) gradient[i] *= own * (1 - own);
    }
    return gradient;
}

// The block's part of the bias's gradient. Every thread must call this.
__device__ __forceinline__ void store_bias_part(float* bias_parts, int channel, int pack, int lane, Floats<PACK> own) {
    if (!BIAS_LEARNS) return;
    own = sum_over_lanes<BLOCK_PACKS, LANES>(own, pack, lane);
    if (channel < CHANNELS && lane == 0) store(bias_parts + blockIdx.x * CHANNELS + channel, own);
}
