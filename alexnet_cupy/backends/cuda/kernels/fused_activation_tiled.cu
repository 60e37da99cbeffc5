// A specialised kernel: `fused_activation` for the paper's ReLU, LRN and overlapping max pooling, with no padding.
// The general kernel normalises a pixel once for every window that it lies in. Here a block normalises the pixels under
// WINDOWS_DOWN x WINDOWS_ACROSS windows once, into shared memory. They stay in float, so the argmax is the same.
// A block is BLOCK_PACKS packs of eight channels by LANES pixels.
#include "fused_activation.cuh"

constexpr int TILE_HEIGHT = (WINDOWS_DOWN - 1) * STRIDE + SIZE, TILE_WIDTH = (WINDOWS_ACROSS - 1) * STRIDE + SIZE;
constexpr int TILE_PIXELS = TILE_HEIGHT * TILE_WIDTH;

extern "C" __global__ void __launch_bounds__(THREADS, 3) fused_activation_tiled(
    int images,
    float k, float alpha, float beta,
    const Real* __restrict__ x,
    const float* __restrict__ bias,
    Real* __restrict__ y,
    unsigned char* __restrict__ argmax
) {
    // A pack's two halves are stored apart, so that neighbouring threads use neighbouring banks.
    __shared__ float4 tile[2][TILE_PIXELS][BLOCK_PACKS];
    unsigned flat = blockIdx.x;
    const int channel = (take_axis(flat, CHANNELS / PACK / BLOCK_PACKS) * BLOCK_PACKS + threadIdx.x) * PACK;
    const int first_x = take_axis(flat, (OUT_WIDTH + WINDOWS_ACROSS - 1) / WINDOWS_ACROSS) * WINDOWS_ACROSS;
    const int first_y = take_axis(flat, (OUT_HEIGHT + WINDOWS_DOWN - 1) / WINDOWS_DOWN) * WINDOWS_DOWN, image = flat;
    const auto biases = load_bias<RADIUS>(bias, channel);

#pragma unroll
    for (int turn = 0; turn < TILE_PIXELS; turn += LANES) {
        const unsigned pixel = turn + threadIdx.y;
        const int at_y = first_y * STRIDE + pixel / TILE_WIDTH, at_x = first_x * STRIDE + pixel % TILE_WIDTH;
        if (pixel >= TILE_PIXELS || at_y >= HEIGHT || at_x >= WIDTH) continue;
        const Real* source = x + ((image * HEIGHT + at_y) * WIDTH + at_x) * CHANNELS;
        const auto b = lrn(activate(load_with_halo<RADIUS>(source, channel), biases), k, alpha, beta);
        tile[0][pixel][threadIdx.x] = {b[0], b[1], b[2], b[3]};
        tile[1][pixel][threadIdx.x] = {b[4], b[5], b[6], b[7]};
    }
    __syncthreads();

    for (unsigned window = threadIdx.y; window < WINDOWS_DOWN * WINDOWS_ACROSS; window += LANES) {
        const int down = window / WINDOWS_ACROSS, across = window % WINDOWS_ACROSS;
        const int out_y = first_y + down, out_x = first_x + across;
        if (out_y >= OUT_HEIGHT || out_x >= OUT_WIDTH) continue;
        Floats<PACK> best{};
        Values<int, PACK> best_place{};
#pragma unroll
        for (int place = 0; place < SIZE * SIZE; place++) {
            const int pixel = (down * STRIDE + place / SIZE) * TILE_WIDTH + across * STRIDE + place % SIZE;
            const float4 low = tile[0][pixel][threadIdx.x], high = tile[1][pixel][threadIdx.x];
            const Floats<PACK> b{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                // Nothing is negative, so floats compare like their bits, and a NaN's bits are the largest.
                if (place == 0 || __float_as_uint(b[i]) > __float_as_uint(best[i])) {
                    best[i] = b[i];
                    best_place[i] = place;
                }
            }
        }
        store_output(y, argmax, images, image, out_y, out_x, channel, best, best_place);
    }
}
