// A specialised kernel: the next convolution's `col2im` fused with `fused_activation_backward`, so the gradient between
// them is never written. It is used only without LRN or pooling, so the window's constants describe that convolution.
#include "im2col.cuh"
#include "fused_activation_backward.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 3) col2im_activation_backward(
    int images,
    const Real* __restrict__ x,
    const float* __restrict__ bias,
    const Real* __restrict__ patches,
    Gradient* __restrict__ dx,
    float* __restrict__ bias_parts
) {
    const int channel = (blockIdx.y * BLOCK_PACKS + threadIdx.x) * PACK;
    Floats<PACK> bias_gradient{};
    if (channel < CHANNELS) {
        const auto biases = load_bias<0>(bias, channel);
        const unsigned pixels = images * (HEIGHT * WIDTH);
        for (unsigned pixel = blockIdx.x * LANES + threadIdx.y; pixel < pixels; pixel += gridDim.x * LANES) {
            unsigned flat = pixel;
            const int at_x = take_axis(flat, WIDTH), at_y = take_axis(flat, HEIGHT), image = flat;
            const auto a = activate(load<PACK>(x + pixel * CHANNELS + channel), biases);
            const auto gradient = activate_backward(a, sum_of_copies(patches, images, image, at_y, at_x, channel));
            store(dx + place_in_dx(images, image, at_y, at_x, channel), gradient);
            bias_gradient += gradient;
        }
    }
    store_bias_part(bias_parts, channel, threadIdx.x, threadIdx.y, bias_gradient);
}
