// Combines per-image means and variances into per-group ones, and updates the running averages.
// A thread takes PACK channels.
#include "sums.cuh"

extern "C" __global__ void group_moments(
    unsigned threads,
    int images, int channels, int group, int pixels,
    float averaging_rate,
    const int* __restrict__ count,  // the number of real images here, and the full batch size
    const float* __restrict__ moments,
    const float* __restrict__ running_mean,
    const float* __restrict__ running_variance,
    float* __restrict__ means,
    float* __restrict__ variances,
    float* __restrict__ mean_deltas,
    float* __restrict__ variance_deltas
) {
    unsigned flat = thread_number();
    if (flat >= threads) return;
    const int channel = take_axis(flat, channels / PACK) * PACK, first = flat * group;
    const int end = min(first + group, count[0]), real = max(end - first, 0), values = real * pixels;
    const float per_image = 1.f / max(real, 1), share = averaging_rate * real / count[1];

    auto mean = sum_of<PACK>(moments + channel, first, end, 1, channels);
#pragma unroll
    for (int i = 0; i < PACK; i++) mean[i] *= per_image;

    // The variance within the images, plus the variance between their means.
    auto variance = sum_of<PACK>(moments + images * channels + channel, first, end, 1, channels);
#pragma unroll 8
    for (int image = first; image < end; image++) {
        const auto image_mean = load<PACK>(moments + image * channels + channel);
#pragma unroll
        for (int i = 0; i < PACK; i++) variance[i] += (image_mean[i] - mean[i]) * (image_mean[i] - mean[i]);
    }

    auto mean_delta = load<PACK>(running_mean + channel), variance_delta = load<PACK>(running_variance + channel);
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        variance[i] *= per_image;
        mean_delta[i] = real ? share * (mean[i] - mean_delta[i]) : 0;
        variance_delta[i] = values > 1 ? share * (variance[i] * values / (values - 1) - variance_delta[i]) : 0;
    }
    const int offset = thread_number() * PACK;
    store(means + offset, mean);
    store(variances + offset, variance);
    store(mean_deltas + offset, mean_delta);
    store(variance_deltas + offset, variance_delta);
}

extern "C" __global__ void update_running_average(
    unsigned threads, int rows,
    const int* __restrict__ overflow, const float* __restrict__ delta, float* __restrict__ average
) {
    if (thread_number() >= threads || overflow[0] || overflow[1]) return;
    const int channel = thread_number() * PACK;
    auto values = load<PACK>(average + channel);
    values += sum_of<PACK>(delta + channel, 0, rows, 1, threads * PACK);
    store(average + channel, values);
}
