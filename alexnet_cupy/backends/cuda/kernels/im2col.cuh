// The layout of im2col, plain or row-wise, which `backends/patches.py` draws.
// The patches are (GROUPS, images, OUT_HEIGHT, RUNS, RUN); a run is RUN_STRIPS strips of STRIP values.
// Constants: Real, PACK; the maps' HEIGHT, WIDTH, CHANNELS; the window's SIZE, STRIDE, TOP, LEFT, OUT_HEIGHT,
// OUT_WIDTH; GROUPS, STRIP, RUNS, RUN_STRIPS, RUN.

constexpr unsigned GROUP_CHANNELS = CHANNELS / GROUPS;

// Sums every copy of one pixel's PACK channels. Each thread gathers, so no atomic addition is needed.
__device__ __forceinline__ Floats<PACK> sum_of_copies(
    const Real* patches, int images, int image, int pixel_y, int pixel_x, unsigned channel
) {
    constexpr int OVERLAP = (SIZE + STRIDE - 1) / STRIDE;
    const int y = pixel_y + TOP, x = pixel_x + LEFT, group = channel / GROUP_CHANNELS;
    const Real* image_runs = patches + (group * images + image) * (OUT_HEIGHT * RUNS * RUN) + channel % GROUP_CHANNELS;

    Floats<PACK> sum{};
#pragma unroll
    for (int up = 0; up < OVERLAP; up++) {
        const int row = y / STRIDE - up, dy = y - row * STRIDE;
        if (dy >= SIZE || !within(row, OUT_HEIGHT)) continue;
#pragma unroll
        for (int back = 0; back < (RUNS == 1 ? 1 : OVERLAP); back++) {
            const int run = RUNS == 1 ? 0 : x / STRIDE - back, strip = x - run * STRIDE;
            if (strip < RUN_STRIPS && within(run, RUNS))
                sum += load<PACK>(image_runs + (row * RUNS + run) * RUN + strip * STRIP + dy * GROUP_CHANNELS);
        }
    }
    return sum;
}
