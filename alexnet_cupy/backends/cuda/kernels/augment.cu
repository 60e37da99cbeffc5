// Writes the network's input images, with zeros after the last image of a short batch.
// Constants: Real, PACK.
#include "augment.cuh"

extern "C" __global__ void augment(
    unsigned threads,
    const Pixel* __restrict__ pixels,
    const int* __restrict__ views,
    const float* __restrict__ lighting,
    const float* __restrict__ mean,
    float red_scale, float green_scale, float blue_scale,
    int count,
    Real* __restrict__ images
) {
    unsigned flat = thread_number();
    if (flat >= threads) return;
    const unsigned first = take_axis(flat, CROP * 3 / PACK) * PACK;
    const int y = take_axis(flat, CROP), image = flat;
    const Augmentation input{pixels, views, lighting, mean, red_scale, green_scale, blue_scale};

    Floats<PACK> values{};
    if (image < count) {
#pragma unroll
        for (int i = 0; i < PACK; i++) values[i] = input.stripe(image, (first + i) / 3, (first + i) % 3)[y];
    }
    store(images + thread_number() * PACK, values);
}
