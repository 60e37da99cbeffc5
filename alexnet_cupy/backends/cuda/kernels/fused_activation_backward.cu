// The gradient of `fused_activation` in one pass. It recomputes the activations from x, and sums the bias's gradient.
#include "fused_activation_backward.cuh"

// Section 3.4: pooling windows overlap, so a pixel collects from every window that it lies in.
__device__ __forceinline__ Floats<SPAN> pool_backward(
    const Real* dy, const unsigned char* argmax, int image, int y, int x, int channel
) {
    constexpr int OVERLAP = (SIZE + STRIDE - 1) / STRIDE;
    Floats<SPAN> sum{};
#pragma unroll
    for (int window = 0; window < OVERLAP * OVERLAP; window++) {
        const int out_y = (y + TOP) / STRIDE - window / OVERLAP, out_x = (x + LEFT) / STRIDE - window % OVERLAP;
        const int down = y + TOP - out_y * STRIDE, across = x + LEFT - out_x * STRIDE;
        if (down >= SIZE || across >= SIZE || !within(out_y, OUT_HEIGHT) || !within(out_x, OUT_WIDTH)) continue;
        const int pixel = ((image * OUT_HEIGHT + out_y) * OUT_WIDTH + out_x) * CHANNELS;
        const auto share = load_with_halo<RADIUS>(dy + pixel, channel);
        if (POOL == MAX_POOL) {
            const auto best_place = load_with_halo<RADIUS, int>(argmax + pixel, channel);
#pragma unroll
            for (int i = 0; i < SPAN; i++)
                if (best_place[i] == down * SIZE + across) sum[i] += share[i];
        } else {
#pragma unroll
            for (int i = 0; i < SPAN; i++) sum[i] += POOL ? share[i] / pixels_in_window(out_y, out_x) : share[i];
        }
    }
    return sum;
}

struct HaloIsLoaded {
    template <int N>
    __device__ Floats<N> operator()(const Floats<N>& values) const { return values; }
};

extern "C" __global__ void __launch_bounds__(THREADS, 3) fused_activation_backward(
    int images,
    float k, float alpha, float beta,
    const Real* __restrict__ x,
    const float* __restrict__ bias,
    const unsigned char* __restrict__ argmax,
    const Real* __restrict__ dy,
    Gradient* __restrict__ dx,
    float* __restrict__ bias_parts
) {
    const int channel = (blockIdx.y * BLOCK_PACKS + threadIdx.x) * PACK;
    Floats<PACK> bias_gradient{};
    if (channel < CHANNELS) {
        const auto biases = load_bias<2 * RADIUS>(bias, channel);
        const unsigned pixels = images * (HEIGHT * WIDTH);
        for (unsigned pixel = blockIdx.x * LANES + threadIdx.y; pixel < pixels; pixel += gridDim.x * LANES) {
            unsigned flat = pixel;
            const int at_x = take_axis(flat, WIDTH), at_y = take_axis(flat, HEIGHT), image = flat;
            const auto a = activate(load_with_halo<2 * RADIUS>(x + pixel * CHANNELS, channel), biases);
            const auto db = pool_backward(dy, argmax, image, at_y, at_x, channel);
            const auto gradient = activate_backward(a, lrn_backward(a, db, HaloIsLoaded{}, k, alpha, beta));
            store(dx + place_in_dx(images, image, at_y, at_x, channel), gradient);
            bias_gradient += gradient;
        }
    }
    store_bias_part(bias_parts, channel, threadIdx.x, threadIdx.y, bias_gradient);
}
