// y = pool(lrn(activation(x + bias))), reading x once and writing only the pooled output.
#include "fused_activation.cuh"

extern "C" __global__ void fused_activation(
    unsigned threads,
    int images,
    float k, float alpha, float beta,
    const Real* __restrict__ x,
    const float* __restrict__ bias,
    Real* __restrict__ y,
    unsigned char* __restrict__ argmax
) {
    unsigned flat = thread_number();
    if (flat >= threads) return;
    const int channel = take_axis(flat, CHANNELS / PACK) * PACK;
    const int out_x = take_axis(flat, OUT_WIDTH), out_y = take_axis(flat, OUT_HEIGHT), image = flat;
    const auto biases = load_bias<RADIUS>(bias, channel);

    Floats<PACK> pooled;
    Values<int, PACK> best_place{};
#pragma unroll
    for (int i = 0; i < PACK; i++) pooled[i] = POOL == MAX_POOL ? -__int_as_float(0x7f800000) : 0;

#pragma unroll
    for (int place = 0; place < SIZE * SIZE; place++) {
        const int at_y = out_y * STRIDE - TOP + place / SIZE, at_x = out_x * STRIDE - LEFT + place % SIZE;
        if (!within(at_y, HEIGHT) || !within(at_x, WIDTH)) continue;
        const Real* pixel = x + ((image * HEIGHT + at_y) * WIDTH + at_x) * CHANNELS;
        const auto b = lrn(activate(load_with_halo<RADIUS>(pixel, channel), biases), k, alpha, beta);
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            if (POOL != MAX_POOL) {
                pooled[i] += b[i];
            } else if (b[i] > pooled[i] || b[i] != b[i]) {  // strictly greater: a tie goes to the first
                pooled[i] = b[i];
                best_place[i] = place;
            }
        }
    }

    if (POOL == AVERAGE_POOL) {
#pragma unroll
        for (int i = 0; i < PACK; i++) pooled[i] /= pixels_in_window(out_y, out_x);
    }
    store_output(y, argmax, images, image, out_y, out_x, channel, pooled, best_place);
}
