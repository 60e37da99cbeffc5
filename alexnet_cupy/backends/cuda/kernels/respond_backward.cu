// The gradient of `respond` in one pass, which recomputes the activations from x and sums the bias's gradient.
// A block is BLOCK_PACKS packs of channels by LANES pixels, and strides over the pixels.
// dx is (groups, images, HEIGHT, MARGIN + WIDTH + MARGIN, GROUP_CHANNELS) of type Gradient.
#include "lanes.cuh"
#include "neurons.cuh"

constexpr int SPAN = PACK + 2 * RADIUS;

// Section 3.4: pooling windows overlap, so a pixel collects from every window that it lies in.
__device__ __forceinline__ Floats<SPAN> unpool(
    const Real* dy, const unsigned char* winners, int image, int y, int x, int channel
) {
    constexpr int OVERLAP = (SIZE + STRIDE - 1) / STRIDE;
    Floats<SPAN> sum{};
#pragma unroll
    for (int window = 0; window < OVERLAP * OVERLAP; window++) {
        const int row = (y + TOP) / STRIDE - window / OVERLAP, column = (x + LEFT) / STRIDE - window % OVERLAP;
        const int down = y + TOP - row * STRIDE, across = x + LEFT - column * STRIDE;
        if (down >= SIZE || across >= SIZE || !within(row, ROWS) || !within(column, COLUMNS)) continue;
        const int pixel = ((image * ROWS + row) * COLUMNS + column) * CHANNELS;
        const auto share = load_with_halo<RADIUS>(dy + pixel, channel);
        if (POOL == MAX_POOL) {
            const auto winner = load_with_halo<RADIUS, int>(winners + pixel, channel);
#pragma unroll
            for (int i = 0; i < SPAN; i++)
                if (winner[i] == down * SIZE + across) sum[i] += share[i];
        } else {
#pragma unroll
            for (int i = 0; i < SPAN; i++) sum[i] += POOL ? share[i] / pixels_in_window(row, column) : share[i];
        }
    }
    return sum;
}

// With b = a d^-beta: da = db d^-beta - 2 alpha beta a * (sum over the neighbours of db b / d).
__device__ __forceinline__ Floats<PACK> unnormalise(
    const Floats<SPAN + 2 * RADIUS>& a, const Floats<SPAN>& db, float k, float alpha, float beta
) {
    Floats<SPAN> direct = db, shares{};
    if (RADIUS) {
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
            const float d = denominator(a, RADIUS + i, k, alpha), steeper = db[i] * __powf(d, -beta - 1);
            direct[i] = steeper * d;
            shares[i] = steeper * a[RADIUS + i];
        }
    }
    Floats<PACK> da;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        float neighbours = 0;
#pragma unroll
        for (int j = 0; j <= 2 * RADIUS; j++) neighbours += shares[i + j];
        da[i] = RADIUS ? direct[RADIUS + i] - 2 * alpha * beta * a[2 * RADIUS + i] * neighbours : direct[i];
    }
    return da;
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) respond_backward(
    int images,
    float k, float alpha, float beta,
    const Real* __restrict__ x,
    const float* __restrict__ bias,
    const unsigned char* __restrict__ winners,
    const Real* __restrict__ dy,
    Gradient* __restrict__ dx,
    float* __restrict__ bias_parts
) {
    const int channel = (blockIdx.y * BLOCK_PACKS + threadIdx.x) * PACK;
    Floats<PACK> bias_gradient{};
    if (channel < CHANNELS) {
        const auto biases = load_bias<2 * RADIUS>(bias, channel);
        const int group = channel / GROUP_CHANNELS;
        const unsigned pixels = images * (HEIGHT * WIDTH);
        for (unsigned pixel = blockIdx.x * LANES + threadIdx.y; pixel < pixels; pixel += gridDim.x * LANES) {
            unsigned index = pixel;
            const int at_x = take_axis(index, WIDTH), at_y = take_axis(index, HEIGHT), image = index;
            const auto a = activate(load_with_halo<2 * RADIUS>(x + pixel * CHANNELS, channel), biases);
            auto gradient = unnormalise(a, unpool(dy, winners, image, at_y, at_x, channel), k, alpha, beta);
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                const float own = a[2 * RADIUS + i];
                if (ACTIVATION == RELU && !(own > 0)) gradient[i] = 0;
                if (ACTIVATION == TANH) gradient[i] *= 1 - own * own;
            }
            const int line = (group * images + image) * HEIGHT + at_y;
            store(dx + (line * (WIDTH + 2 * MARGIN) + MARGIN + at_x) * GROUP_CHANNELS + channel % GROUP_CHANNELS, gradient);
            bias_gradient += gradient;
        }
    }
    if (HAS_BIAS) {
        bias_gradient = sum_over_lanes<BLOCK_PACKS, LANES>(bias_gradient);
        if (channel < CHANNELS && threadIdx.y == 0) store(bias_parts + blockIdx.x * CHANNELS + channel, bias_gradient);
    }
}
