// Helpers for the fused activation's backward kernels. A block is BLOCK_PACKS packs of channels by LANES threads,
// which stride over the feature maps.
#include "grouped_gradient.cuh"
#include "lrn.cuh"
#include "sums.cuh"

constexpr int SPAN = PACK + 2 * RADIUS;

// Section 3.1: the gradient of the nonlinearity. `a` may have a halo.
template <int N>
__device__ __forceinline__ Floats<PACK> activate_backward(const Floats<N>& a, Floats<PACK> gradient) {
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const float value = a[(N - PACK) / 2 + i];
        if (ACTIVATION == RELU && value <= 0) gradient[i] = 0;
        if (ACTIVATION == TANH) gradient[i] *= 1 - value * value;
        if (ACTIVATION == SIGMOID) gradient[i] *= value * (1 - value);
    }
    return gradient;
}

// Stores the block's partial sum of the bias's gradient. Every thread must call this.
__device__ __forceinline__ void store_bias_part(float* bias_parts, int channel, int pack, int lane, Floats<PACK> sum) {
    if (!BIAS_LEARNS) return;
    sum = sum_over_lanes<BLOCK_PACKS, LANES>(sum, pack, lane);
    if (channel < CHANNELS && lane == 0) store(bias_parts + blockIdx.x * CHANNELS + channel, sum);
}
