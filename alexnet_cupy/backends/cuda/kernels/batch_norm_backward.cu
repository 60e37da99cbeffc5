// dx = gain (dz - mean of dz - u * mean of dz u) / sqrt(variance + epsilon), the means being over the group.
#include "batch_norm.cuh"
#include "grouped_gradient.cuh"

extern "C" __global__ void batch_norm_backward(
    int images, int group, float epsilon,
    const int* __restrict__ count,
    const Real* __restrict__ x,
    const float* __restrict__ mean,
    const float* __restrict__ variance,
    const float* __restrict__ gain,
    const Real* __restrict__ dz,
    const float* __restrict__ sums,  // null, as are the products, where the mean and the variance are constants
    const float* __restrict__ products,
    Gradient* __restrict__ dx
) {
    const Place place = thread_place();
    const int group_number = place.image / group, offset = place.in_row(group_number);
    const Standardiser standardise(mean, variance, offset, epsilon);
    const auto gains = load<PACK>(gain + place.channel);
    const auto sum = sums ? load<PACK>(sums + offset) : Floats<PACK>{};
    const auto product = sums ? load<PACK>(products + offset) : Floats<PACK>{};
    const bool is_real = place.image < count[0];
    const float per_value = 1.f / (max(min(count[0] - group_number * group, group), 1) * PIXELS);

#pragma unroll 2
    for (int pixel = threadIdx.y; pixel < PIXELS; pixel += LANES) {
        const auto u = sums ? standardise(load<PACK>(x + place.at(pixel))) : Floats<PACK>{};
        auto gradient = load<PACK>(dz + place.at(pixel));
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const float unexplained = gradient[i] - (sum[i] + u[i] * product[i]) * per_value;
            gradient[i] = is_real ? gains[i] * standardise.inverse_deviation[i] * unexplained : 0;
        }
        store(dx + place_in_dx(images, place.image, pixel / WIDTH, pixel % WIDTH, place.channel), gradient);
    }
}
