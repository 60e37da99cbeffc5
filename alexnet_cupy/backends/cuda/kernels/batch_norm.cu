// Batch normalisation's forward pass, and the sums that its backward pass starts from.
#include "batch_norm.cuh"
#include "sums.cuh"

// Reduces two sums together, because a block has one shared-memory buffer for reductions. Lane 0 gets the results.
__device__ __forceinline__ void sum_both_over_lanes(Floats<PACK>& first, Floats<PACK>& second) {
    Floats<2 * PACK> both;
#pragma unroll
    for (int i = 0; i < PACK; i++) both[i] = first[i], both[PACK + i] = second[i];
    both = sum_over_lanes<BLOCK_PACKS, LANES>(both, threadIdx.x, threadIdx.y);
#pragma unroll
    for (int i = 0; i < PACK; i++) first[i] = both[i], second[i] = both[PACK + i];
}

extern "C" __global__ void image_moments(int images, const Real* __restrict__ x, float* __restrict__ moments) {
    const Place place = thread_place();
    // A one-pass variance is a difference of squares. Subtracting a typical value first avoids cancellation.
    const auto origin = load<PACK>(x + place.at(HEIGHT / 2 * WIDTH + WIDTH / 2));
    Floats<PACK> sum{}, squares{};
#pragma unroll 4
    for (int pixel = threadIdx.y; pixel < PIXELS; pixel += LANES) {
        const auto values = load<PACK>(x + place.at(pixel));
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const float offset = values[i] - origin[i];
            sum[i] += offset;
            squares[i] += offset * offset;
        }
    }
    sum_both_over_lanes(sum, squares);
    if (threadIdx.y > 0) return;

    Floats<PACK> mean, variance;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const float offset = sum[i] / PIXELS, spread = squares[i] / PIXELS - offset * offset;
        mean[i] = origin[i] + offset;
        variance[i] = spread < 0 ? 0 : spread;  // unlike fmaxf, this lets a NaN through
    }
    store(moments + place.in_row(place.image), mean);
    store(moments + place.in_row(images + place.image), variance);
}

extern "C" __global__ void batch_norm_forward(
    int group, float epsilon,
    const int* __restrict__ count,
    const Real* __restrict__ x,
    const float* __restrict__ mean,
    const float* __restrict__ variance,
    const float* __restrict__ gain,
    Real* __restrict__ z
) {
    const Place place = thread_place();
    const Standardiser standardise(mean, variance, place.in_row(place.image / group), epsilon);
    const auto gains = load<PACK>(gain + place.channel);
    const bool is_real = place.image < count[0];
#pragma unroll 4
    for (int pixel = threadIdx.y; pixel < PIXELS; pixel += LANES) {
        auto values = standardise(load<PACK>(x + place.at(pixel)));
#pragma unroll
        for (int i = 0; i < PACK; i++) values[i] = is_real ? gains[i] * values[i] : 0;
        store(z + place.at(pixel), values);
    }
}

extern "C" __global__ void batch_norm_backward_sums(
    int group, float epsilon,
    const Real* __restrict__ x,
    const float* __restrict__ mean,
    const float* __restrict__ variance,
    const Real* __restrict__ dz,
    float* __restrict__ sums,
    float* __restrict__ products
) {
    const Place place = thread_place();
    const Standardiser standardise(mean, variance, place.in_row(place.image / group), epsilon);
    Floats<PACK> sum{}, product{};
#pragma unroll 4
    for (int pixel = threadIdx.y; pixel < PIXELS; pixel += LANES) {
        const auto u = standardise(load<PACK>(x + place.at(pixel))), gradient = load<PACK>(dz + place.at(pixel));
        sum += gradient;
#pragma unroll
        for (int i = 0; i < PACK; i++) product[i] += gradient[i] * u[i];
    }
    sum_both_over_lanes(sum, product);
    if (threadIdx.y > 0) return;
    store(sums + place.in_row(place.image), sum);
    store(products + place.in_row(place.image), product);
}
