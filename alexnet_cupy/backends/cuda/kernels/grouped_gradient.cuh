// Indexes the gradient of a convolution's output: dx is (groups, images, HEIGHT, MARGIN + WIDTH + MARGIN, DX_CHANNELS).

__device__ __forceinline__ int place_in_dx(int images, int image, int y, int x, int channel) {
    const int line = (channel / DX_CHANNELS * images + image) * HEIGHT + y;
    return (line * (WIDTH + 2 * MARGIN) + MARGIN + x) * DX_CHANNELS + channel % DX_CHANNELS;
}
