// im2col and its adjoint, plain or compact: `backends/lowering.py` draws the layouts.
// The lowered buffer is (GROUPS, images, ROWS, RUNS, RUN); a run is RUN_STRIPS strips of STRIP values.
// Constants: Real, PACK; the maps' HEIGHT, WIDTH, CHANNELS; the window's SIZE, STRIDE, TOP, LEFT, ROWS,
// COLUMNS; GROUPS, STRIP, RUNS, RUN_STRIPS, RUN.

constexpr unsigned GROUP_CHANNELS = CHANNELS / GROUPS;

// Each thread writes eight values, gathered PACK at a time.
extern "C" __global__ void lower(unsigned threads, int images, const Real* __restrict__ maps, Real* __restrict__ lowered) {
    unsigned index = thread_number();
    if (index >= threads) return;
    const int first = take_axis(index, RUN / 8) * 8, run = take_axis(index, RUNS), row = take_axis(index, ROWS);
    const int image = GROUPS == 1 ? index : index % images, group = GROUPS == 1 ? 0 : index / images;
    const Real* own_maps = maps + image * (HEIGHT * WIDTH * CHANNELS) + group * GROUP_CHANNELS;

    Values<Real, 8> values;
#pragma unroll
    for (int i = 0; i < 8; i += PACK) {
        unsigned place = first + i;
        const unsigned in_strip = take_axis(place, STRIP);
        const int strip = place, dy = in_strip / GROUP_CHANNELS, channel = in_strip % GROUP_CHANNELS;
        const int y = row * STRIDE + dy - TOP, x = run * STRIDE + strip - LEFT;
        const bool is_pixel = strip < RUN_STRIPS && dy < SIZE && within(y, HEIGHT) && within(x, WIDTH);
        Values<Real, PACK> pack{};
        if (is_pixel) pack = load<PACK, Real>(own_maps + (y * WIDTH + x) * CHANNELS + channel);
#pragma unroll
        for (int j = 0; j < PACK; j++) values[i + j] = pack[j];
    }
    store(lowered + thread_number() * 8, values);
}

// Each thread gathers the copies of its own pixel, so nothing is added atomically.
extern "C" __global__ void fold(unsigned threads, int images, const Real* __restrict__ lowered, Real* __restrict__ maps) {
    unsigned index = thread_number();
    if (index >= threads) return;
    const int channel = take_axis(index, GROUP_CHANNELS / PACK) * PACK, group = take_axis(index, GROUPS);
    const int x = take_axis(index, WIDTH) + LEFT, y = take_axis(index, HEIGHT) + TOP, image = index;
    const Real* own_runs = lowered + (group * images + image) * (ROWS * RUNS * RUN) + channel;
    constexpr int OVERLAP = (SIZE + STRIDE - 1) / STRIDE;

    Floats<PACK> sum{};
#pragma unroll
    for (int up = 0; up < OVERLAP; up++) {
        const int row = y / STRIDE - up, dy = y - row * STRIDE;
        if (dy >= SIZE || !within(row, ROWS)) continue;
#pragma unroll
        for (int back = 0; back < (RUNS == 1 ? 1 : OVERLAP); back++) {
            const int run = RUNS == 1 ? 0 : x / STRIDE - back, strip = x - run * STRIDE;
            if (strip < RUN_STRIPS && within(run, RUNS))
                sum += load<PACK>(own_runs + (row * RUNS + run) * RUN + strip * STRIP + dy * GROUP_CHANNELS);
        }
    }
    store(maps + thread_number() * PACK, sum);
}
