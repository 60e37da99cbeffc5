// Stores the output of `fused_activation` and `fused_activation_tiled`.
// Constants: as in activation.cuh. NEXT_SIZE is 0 unless the output is the row-wise patches of a convolution with
// stride 1. That layer also gives NEXT_TOP, NEXT_LEFT, NEXT_OUT_HEIGHT, NEXT_CHANNELS (of a group), NEXT_STRIP, NEXT_RUN.
#include "lrn.cuh"

__device__ __forceinline__ void store_output(
    Real* y, unsigned char* argmax, int images, int image, int out_y, int out_x, int channel,
    const Floats<PACK>& pooled, const Values<int, PACK>& best_place
) {
    const int offset = ((image * OUT_HEIGHT + out_y) * OUT_WIDTH + out_x) * CHANNELS + channel;
    if (POOL == MAX_POOL) store(argmax + offset, best_place);
    if (!NEXT_SIZE) return store(y + offset, pooled);

    // As patches, a pixel lies in one strip of each of the next layer's rows that see it. The padding stays zero.
    const int group = channel / NEXT_CHANNELS, place = (out_x + NEXT_LEFT) * NEXT_STRIP + channel % NEXT_CHANNELS;
    Real* runs = y + (group * images + image) * (NEXT_OUT_HEIGHT * NEXT_RUN) + place;
    Values<Real, PACK> rounded;
#pragma unroll
    for (int i = 0; i < PACK; i++) rounded[i] = pooled[i];
#pragma unroll
    for (int dy = 0; dy < NEXT_SIZE; dy++) {
        const int next_y = out_y + NEXT_TOP - dy;
        if (within(next_y, NEXT_OUT_HEIGHT)) store(runs + next_y * NEXT_RUN + dy * NEXT_CHANNELS, rounded);
    }
}
