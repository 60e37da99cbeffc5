// Section 5's update of one layer, from its gradients' parts. The first blocks take the biases, whose many short
// parts are shared among LANES threads. The others take the weights, of which each thread sums its own.
// Constants: Real, Rest (see master.cuh), Part; the weights' GROUPS, PARTS, PITCH, LENGTH and PACK; BIASES, BIAS_PACK.
#include "sums.cuh"
#include "master.cuh"

constexpr int BLOCK_WIDTH = THREADS / LANES, BIAS_BLOCKS = (BIASES / BIAS_PACK + BLOCK_WIDTH - 1) / BLOCK_WIDTH;

struct Rule {
    float step_size, momentum, decay, unscale;

    template <int N>
    __device__ Floats<N> step(Floats<N> w, const Floats<N>& gradient, float* velocity) const {
        auto v = load<N>(velocity);
#pragma unroll
        for (int i = 0; i < N; i++) {
            v[i] = momentum * v[i] - step_size * (decay * w[i] + unscale * gradient[i]);
            w[i] += v[i];
        }
        store(velocity, v);
        return w;
    }
};

extern "C" __global__ void update(
    float momentum, float weight_decay, float bias_rate_factor,
    const double* __restrict__ rate,
    const float* __restrict__ loss_scale,
    const int* __restrict__ overflow,
    const Part* __restrict__ weight_parts,
    float* __restrict__ weight_velocity,
    Real* __restrict__ weights,
    Rest* __restrict__ rest,
    int bias_part_count,
    const float* __restrict__ bias_parts,
    float* __restrict__ bias_velocity,
    float* __restrict__ biases
) {
    if (overflow[0] || overflow[1]) return;
    if (blockIdx.x < BIAS_BLOCKS) {
        const Rule rule{float(*rate) * bias_rate_factor, momentum, 0, 1 / *loss_scale};
        const int first = (blockIdx.x * BLOCK_WIDTH + threadIdx.x) * BIAS_PACK;
        const auto own = sum_of<BIAS_PACK>(bias_parts + first, threadIdx.y, first < BIASES ? bias_part_count : 0, LANES, BIASES);
        const auto gradient = sum_over_lanes<BLOCK_WIDTH, LANES>(own, threadIdx.x, threadIdx.y);
        if (first < BIASES && threadIdx.y == 0)
            store(biases + first, rule.step(load<BIAS_PACK>(biases + first), gradient, bias_velocity + first));
        return;
    }

    const Rule rule{float(*rate), momentum, weight_decay, 1 / *loss_scale};
    unsigned index = (blockIdx.x - BIAS_BLOCKS) * THREADS + threadIdx.y * BLOCK_WIDTH + threadIdx.x;
    const int place = take_axis(index, LENGTH / PACK) * PACK, group = index;
    if (group >= GROUPS) return;
    const int first = group * PITCH + place;
    const auto gradient = sum_of<PACK>(weight_parts + group * PARTS * PITCH + place, 0, PARTS, 1, PITCH);
    const auto w = load_master<PACK>(weights + first, rest + first);
    store_master(weights + first, rest + first, rule.step(w, gradient, weight_velocity + first));
}
