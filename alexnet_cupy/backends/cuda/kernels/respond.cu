// y = pool(lrn(activation(x + bias))), reading x once and writing only what survives pooling.
#include "respond.cuh"

extern "C" __global__ void respond(
    unsigned threads,
    int images,
    float k, float alpha, float beta,
    const Real* __restrict__ x,
    const float* __restrict__ bias,
    Real* __restrict__ y,
    unsigned char* __restrict__ winners
) {
    unsigned index = thread_number();
    if (index >= threads) return;
    const int channel = take_axis(index, CHANNELS / PACK) * PACK;
    const int column = take_axis(index, COLUMNS), row = take_axis(index, ROWS), image = index;
    const auto biases = load_bias<RADIUS>(bias, channel);

    Floats<PACK> pooled;
    Values<int, PACK> winner{};
#pragma unroll
    for (int i = 0; i < PACK; i++) pooled[i] = POOL == MAX_POOL ? -__int_as_float(0x7f800000) : 0;

#pragma unroll
    for (int place = 0; place < SIZE * SIZE; place++) {
        const int at_y = row * STRIDE - TOP + place / SIZE, at_x = column * STRIDE - LEFT + place % SIZE;
        if (!within(at_y, HEIGHT) || !within(at_x, WIDTH)) continue;
        const Real* pixel = x + ((image * HEIGHT + at_y) * WIDTH + at_x) * CHANNELS;
        const auto b = normalised(pixel, channel, biases, k, alpha, beta);
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            if (POOL != MAX_POOL) {
                pooled[i] += b[i];
            } else if (b[i] > pooled[i] || b[i] != b[i]) {  // strictly greater: the first of equals wins
                pooled[i] = b[i];
                winner[i] = place;
            }
        }
    }

    if (POOL == AVERAGE_POOL) {
#pragma unroll
        for (int i = 0; i < PACK; i++) pooled[i] /= pixels_in_window(row, column);
    }
    store_output(y, winners, images, image, row, column, channel, pooled, winner);
}
