// What `respond` and its fast form share.
// Constants: those of neurons.cuh. NEXT_SIZE, which is 0 unless the output is lowered for a compact convolution of
// stride 1; and that layer's NEXT_TOP, NEXT_LEFT, NEXT_ROWS, NEXT_CHANNELS (of a group), NEXT_STRIP and NEXT_RUN.
#include "neurons.cuh"

// b = lrn(activation(x + bias)), for one pixel's PACK channels.
__device__ __forceinline__ Floats<PACK> normalised(
    const Real* pixel, int channel, const Floats<PACK + 2 * RADIUS>& biases, float k, float alpha, float beta
) {
    const auto a = activate(load_with_halo<RADIUS>(pixel, channel), biases);
    const auto d = denominators(a, k, alpha);
    Floats<PACK> b;
#pragma unroll
    for (int i = 0; i < PACK; i++) b[i] = RADIUS ? a[RADIUS + i] * __powf(d[i], -beta) : a[i];
    return b;
}

__device__ __forceinline__ void store_output(
    Real* y, unsigned char* winners, int images, int image, int row, int column, int channel,
    const Floats<PACK>& pooled, const Values<int, PACK>& winner
) {
    const int own = ((image * ROWS + row) * COLUMNS + column) * CHANNELS + channel;
    if (POOL == MAX_POOL) store(winners + own, winner);
    if (!NEXT_SIZE) return store(y + own, pooled);

    // Lowered, a pixel lies in one strip of each of the next layer's rows that see it. The padding stays zero.
    const int group = channel / NEXT_CHANNELS, place = (column + NEXT_LEFT) * NEXT_STRIP + channel % NEXT_CHANNELS;
    Real* runs = y + (group * images + image) * (NEXT_ROWS * NEXT_RUN) + place;
    Values<Real, PACK> rounded;
#pragma unroll
    for (int i = 0; i < PACK; i++) rounded[i] = pooled[i];
#pragma unroll
    for (int dy = 0; dy < NEXT_SIZE; dy++) {
        const int next_row = row + NEXT_TOP - dy;
        if (within(next_row, NEXT_ROWS)) store(runs + next_row * NEXT_RUN + dy * NEXT_CHANNELS, rounded);
    }
}
