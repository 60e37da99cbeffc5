// im2col and its adjoint, col2im.
#include "im2col.cuh"

// Each thread writes eight values, gathered PACK at a time.
extern "C" __global__ void im2col(unsigned threads, int images, const Real* __restrict__ maps, Real* __restrict__ patches) {
    unsigned flat = thread_number();
    if (flat >= threads) return;
    const int first = take_axis(flat, RUN / 8) * 8, run = take_axis(flat, RUNS), row = take_axis(flat, OUT_HEIGHT);
    const int image = GROUPS == 1 ? flat : flat % images, group = GROUPS == 1 ? 0 : flat / images;
    const Real* image_maps = maps + image * (HEIGHT * WIDTH * CHANNELS) + group * GROUP_CHANNELS;

    Values<Real, 8> values;
#pragma unroll
    for (int i = 0; i < 8; i += PACK) {
        unsigned place = first + i;
        const unsigned in_strip = take_axis(place, STRIP);
        const int strip = place, dy = in_strip / GROUP_CHANNELS, channel = in_strip % GROUP_CHANNELS;
        const int y = row * STRIDE + dy - TOP, x = run * STRIDE + strip - LEFT;
        const bool is_pixel = strip < RUN_STRIPS && dy < SIZE && within(y, HEIGHT) && within(x, WIDTH);
        Values<Real, PACK> pack{};
        if (is_pixel) pack = load<PACK, Real>(image_maps + (y * WIDTH + x) * CHANNELS + channel);
#pragma unroll
        for (int j = 0; j < PACK; j++) values[i + j] = pack[j];
    }
    store(patches + thread_number() * 8, values);
}

extern "C" __global__ void col2im(unsigned threads, int images, const Real* __restrict__ patches, Real* __restrict__ maps) {
    unsigned flat = thread_number();
    if (flat >= threads) return;
    const int channel = take_axis(flat, CHANNELS / PACK) * PACK;
    const int x = take_axis(flat, WIDTH), y = take_axis(flat, HEIGHT), image = flat;
    store(maps + thread_number() * PACK, sum_of_copies(patches, images, image, y, x, channel));
}
