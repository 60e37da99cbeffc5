// The SGD update of one layer (section 5), from the partial sums of its gradients. The first `bias_blocks` blocks
// update the biases, which have many short partial sums, so LANES threads share each total. The other blocks update the
// weights, with one thread per total. `weight_parts` is (gridDim.y, part_count, pitch), with padding after `length`.
// Constants: Real, Remainder (see master_weights.cuh), Part, PACK, BIAS_PACK, LANES.
#include "master_weights.cuh"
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
    const double* __restrict__ lr,
    const float* __restrict__ loss_scale,
    const int* __restrict__ overflow,
    int part_count, int pitch, int length,
    const Part* __restrict__ weight_parts,
    float* __restrict__ weight_velocity,
    Real* __restrict__ weights,
    Remainder* __restrict__ remainder,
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
        auto v = load<PACK>(weight_velocity + first), w = load_master<PACK>(weights + first, remainder + first);
        const auto gradient = sum_of<PACK>(weight_parts + group * part_count * pitch + place, 0, part_count, 1, pitch);
        Rule{float(*lr), momentum, weight_decay, 1 / *loss_scale}.apply(gradient, v, w);
        store(weight_velocity + first, v);
        store_master(weights + first, remainder + first, w);
    } else if (group == 0) {
        const int first = (blockIdx.x * BLOCK_WIDTH + threadIdx.x) * BIAS_PACK, end = first < bias_count ? bias_part_count : 0;
        const auto partial = sum_of<BIAS_PACK>(bias_parts + first, threadIdx.y, end, LANES, bias_count);
        const auto gradient = sum_over_lanes<BLOCK_WIDTH, LANES>(partial, threadIdx.x, threadIdx.y);
        if (first >= bias_count || threadIdx.y > 0) return;
        auto v = load<BIAS_PACK>(bias_velocity + first), w = load<BIAS_PACK>(biases + first);
        Rule{float(*lr) * bias_rate_factor, momentum, 0, 1 / *loss_scale}.apply(gradient, v, w);
        store(bias_velocity + first, v);
        store(biases + first, w);
    }
}
