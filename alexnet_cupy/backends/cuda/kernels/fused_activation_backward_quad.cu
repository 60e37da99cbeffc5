// A specialised kernel: `fused_activation_backward` for the paper's 3x3 max pooling, with stride 2 and no padding.
// A pixel lies in one, two or four windows, so the warps of the general kernel diverge. Here a thread takes a quad of
// 2x2 pixels, which always fill nine places of four windows, and it reads each window once.
// A thread also gets its halos from its neighbours in the warp. A column's channels must not straddle two warps, so
// only the first WARP_THREADS of each warp have work. The others only take part in the shuffles.
#include "fused_activation_backward.cuh"

constexpr int QUADS_DOWN = (HEIGHT + 1) / 2, QUADS_ACROSS = (WIDTH + 1) / 2;

__device__ __forceinline__ Floats<SPAN> with_halo(const Floats<PACK>& centre, int channel) {
    const int in_column = channel % COLUMN_CHANNELS;
    Floats<SPAN> values;
#pragma unroll
    for (int i = 0; i < PACK; i++) values[RADIUS + i] = centre[i];
#pragma unroll
    for (int i = 0; i < RADIUS; i++) {
        const float before = __shfl_up_sync(0xffffffff, centre[PACK - RADIUS + i], 1);
        const float after = __shfl_down_sync(0xffffffff, centre[i], 1);
        values[i] = in_column > 0 ? before : 0;
        values[RADIUS + PACK + i] = in_column + PACK < COLUMN_CHANNELS ? after : 0;
    }
    return values;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) fused_activation_backward_quad(
    int images,
    float k, float alpha, float beta,
    const Real* __restrict__ x,
    const float* __restrict__ bias,
    const unsigned char* __restrict__ argmax,
    const Real* __restrict__ dy,
    Gradient* __restrict__ dx,
    float* __restrict__ bias_parts
) {
    const int worker = threadIdx.x / 32 * WARP_THREADS + threadIdx.x % 32, pack = worker % BLOCK_PACKS;
    const int lane = threadIdx.x % 32 < WARP_THREADS ? worker / BLOCK_PACKS : LANES, channel = pack * PACK;
    const auto biases = load_bias<0>(bias, channel);
    const auto widen = [=](const Floats<PACK>& centre) { return with_halo(centre, channel); };
    Floats<PACK> bias_gradient{};

    const unsigned quads = images * (QUADS_DOWN * QUADS_ACROSS);
    for (unsigned first = blockIdx.x * LANES; first < quads; first += gridDim.x * LANES) {
        unsigned flat = first + lane;
        const bool has_work = lane < LANES && flat < quads;
        const int quad_x = take_axis(flat, QUADS_ACROSS), quad_y = take_axis(flat, QUADS_DOWN), image = flat;
        const auto is_on_map = [&](int pixel) {
            return has_work && 2 * quad_y + pixel / 2 < HEIGHT && 2 * quad_x + pixel % 2 < WIDTH;
        };

        // All the loads come first, so that they wait for memory together.
        Packed<Real, PACK> xs[4]{}, shares[4]{};
        Packed<unsigned char, PACK> places[4]{};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int pixel = (image * HEIGHT + 2 * quad_y + i / 2) * WIDTH + 2 * quad_x + i % 2;
            if (is_on_map(i)) xs[i] = load_packed<PACK>(x + pixel * CHANNELS + channel);
            const int window = (image * OUT_HEIGHT + quad_y - i / 2) * OUT_WIDTH + quad_x - i % 2;
            if (!has_work || !within(quad_y - i / 2, OUT_HEIGHT) || !within(quad_x - i % 2, OUT_WIDTH)) continue;
            shares[i] = load_packed<PACK>(dy + window * CHANNELS + channel);
            places[i] = load_packed<PACK>(argmax + window * CHANNELS + channel);
        }

        Floats<PACK> db[4]{};
#pragma unroll
        for (int window = 0; window < 4; window++) {
            const auto share = unpack<float>(shares[window]);
            const auto best_place = unpack<int>(places[window]);
#pragma unroll
            for (int pixel = 0; pixel < 4; pixel++) {
                const int down = pixel / 2 + window / 2 * 2, across = pixel % 2 + window % 2 * 2;
#pragma unroll
                for (int i = 0; i < PACK; i++)
                    if (down < 3 && across < 3 && best_place[i] == 3 * down + across) db[pixel][i] += share[i];
            }
        }

#pragma unroll
        for (int pixel = 0; pixel < 4; pixel++) {
            const auto a = activate(unpack<float>(xs[pixel]), biases);
            const auto gradient = activate_backward(a, lrn_backward(a, db[pixel], widen, k, alpha, beta));
            if (!is_on_map(pixel)) continue;
            store(dx + place_in_dx(images, image, 2 * quad_y + pixel / 2, 2 * quad_x + pixel % 2, channel), gradient);
            bias_gradient += gradient;
        }
    }
    store_bias_part(bias_parts, channel, pack, lane, bias_gradient);
}
