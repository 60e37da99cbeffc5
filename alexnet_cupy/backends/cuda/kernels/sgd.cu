// Section 5's update of one layer, from its gradients' parts. The first `bias_blocks` take the biases, whose many
// short parts are shared among LANES threads. The others take the weights, of which each thread sums its own.
// The weights' parts are (gridDim.y, part_count, pitch), and the first `length` values of a row learn.
// Constants: Real, Rest (see master.cuh), Part, PACK, BIAS_PACK, LANES.
#include "master.cuh"
#include "sums.cuh"

constexpr int BLOCK_WIDTH = THREADS / LANES;

struct Rule {
    float step_size, momentum, decay, unscale;

    template <int N>
    __device__ void apply(const Floats<N>& gradient, Floats<N>& v, Floats<N>& w) const {
#pragma unroll
        for (int i = 0; i < N; i++) {
            v[i] = momentum * v[i] - step_size * (decay * w[i] + unscale * gradient[i]);
            w[i] += v[i];
        }
    }
};

extern "C" __global__ void update(
    float momentum, float weight_decay, float bias_rate_factor,
    const double* __restrict__ rate,
    const float* __restrict__ loss_scale,
    const int* __restrict__ overflow,
    int part_count, int pitch, int length,
    const Part* __restrict__ weight_parts,
    float* __restrict__ weight_velocity,
    Real* __restrict__ weights,
    Rest* __restrict__ rest,
    int bias_blocks, int bias_part_count, int bias_count,
    const float* __restrict__ bias_parts,
    float* __restrict__ bias_velocity,
    float* __restrict__ biases
) {
    if (overflow[0] || overflow[1]) return;
    const int group = blockIdx.y;

    if (blockIdx.x >= bias_blocks) {
        const unsigned place = ((blockIdx.x - bias_blocks) * THREADS + threadIdx.y * BLOCK_WIDTH + threadIdx.x) * PACK;
        if (place >= length) return;
        const int first = group * pitch + place;
        auto v = load<PACK>(weight_velocity + first), w = load_master<PACK>(weights + first, rest + first);
        const auto gradient = sum_of<PACK>(weight_parts + group * part_count * pitch + place, 0, part_count, 1, pitch);
        Rule{float(*rate), momentum, weight_decay, 1 / *loss_scale}.apply(gradient, v, w);
        store(weight_velocity + first, v);
        store_master(weights + first, rest + first, w);
    } else if (group == 0) {
        const int first = (blockIdx.x * BLOCK_WIDTH + threadIdx.x) * BIAS_PACK, end = first < bias_count ? bias_part_count : 0;
        const auto own = sum_of<BIAS_PACK>(bias_parts + first, threadIdx.y, end, LANES, bias_count);
        const auto gradient = sum_over_lanes<BLOCK_WIDTH, LANES>(own, threadIdx.x, threadIdx.y);
        if (first >= bias_count || threadIdx.y > 0) return;
        auto v = load<BIAS_PACK>(bias_velocity + first), w = load<BIAS_PACK>(biases + first);
        Rule{float(*rate) * bias_rate_factor, momentum, 0, 1 / *loss_scale}.apply(gradient, v, w);
        store(bias_velocity + first, v);
        store(biases + first, w);
    }
}
