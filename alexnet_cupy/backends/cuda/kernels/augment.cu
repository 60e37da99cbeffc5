// Section 4.1: subtract the mean image, crop, mirror and shift the colours.
// Constants: Real, SIDE, CROP, PACK.

extern "C" __global__ void augment(
    unsigned threads,
    const unsigned char* __restrict__ pixels,
    const int* __restrict__ views,  // per image: its row in `pixels`, top, left, mirror
    const float* __restrict__ lighting,
    const float* __restrict__ mean,
    float red_scale, float green_scale, float blue_scale,
    int count,
    Real* __restrict__ images
) {
    unsigned index = thread_number();
    if (index >= threads) return;
    const int first = take_axis(index, CROP * 3 / PACK) * PACK, y = take_axis(index, CROP), image = index;

    Floats<PACK> values{};
    if (image < count) {
        const int* view = views + 4 * image;
        const unsigned char* photo = pixels + size_t(view[0]) * (SIDE * SIDE * 3);
        const int row = ((view[1] + y) * SIDE + view[2]) * 3;
        const bool mirror = view[3];
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const int x = unsigned(first + i) / 3, colour = unsigned(first + i) % 3;
            const int source = row + (mirror ? CROP - 1 - x : x) * 3 + colour;
            const float scale = colour == 0 ? red_scale : colour == 1 ? green_scale : blue_scale;
            values[i] = (photo[source] - mean[source] + lighting[3 * image + colour]) * scale;
        }
    }
    store(images + thread_number() * PACK, values);
}
