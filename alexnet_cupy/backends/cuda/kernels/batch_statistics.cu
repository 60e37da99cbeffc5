// From each image's mean and variance to its group's, and on to the running averages. A thread takes PACK channels.
#include "sums.cuh"

extern "C" __global__ void group_moments(
    unsigned threads,
    int images, int channels, int group, int pixels,
    float averaging_rate,
    const int* __restrict__ count,  // the real images here, and those of a full batch
    const float* __restrict__ moments,
    const float* __restrict__ running_mean,
    const float* __restrict__ running_variance,
    float* __restrict__ means,
    float* __restrict__ variances,
    float* __restrict__ mean_drifts,
    float* __restrict__ variance_drifts
) {
    unsigned flat = thread_number();
    if (flat >= threads) return;
    const int channel = take_axis(flat, channels / PACK) * PACK, first = flat * group;
    const int end = min(first + group, count[0]), real = max(end - first, 0), values = real * pixels;
    const float per_image = 1.f / max(real, 1), share = averaging_rate * real / count[1];

    auto mean = sum_of<PACK>(moments + channel, first, end, 1, channels);
#pragma unroll
    for (int i = 0; i < PACK; i++) mean[i] *= per_image;

    // The variance within the images, plus that between them.
    auto variance = sum_of<PACK>(moments + images * channels + channel, first, end, 1, channels);
#pragma unroll 8
    for (int image = first; image < end; image++) {
        const auto own = load<PACK>(moments + image * channels + channel);
#pragma unroll
        for (int i = 0; i < PACK; i++) variance[i] += (own[i] - mean[i]) * (own[i] - mean[i]);
    }

    auto mean_drift = load<PACK>(running_mean + channel), variance_drift = load<PACK>(running_variance + channel);
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        variance[i] *= per_image;
        mean_drift[i] = real ? share * (mean[i] - mean_drift[i]) : 0;
        variance_drift[i] = values > 1 ? share * (variance[i] * values / (values - 1) - variance_drift[i]) : 0;
    }
    const int own = thread_number() * PACK;
    store(means + own, mean);
    store(variances + own, variance);
    store(mean_drifts + own, mean_drift);
    store(variance_drifts + own, variance_drift);
}

extern "C" __global__ void add_drift(
    unsigned threads, int rows, const int* __restrict__ overflow, const float* __restrict__ drift, float* __restrict__ average
) {
    if (thread_number() >= threads || overflow[0] || overflow[1]) return;
    const int channel = thread_number() * PACK;
    auto values = load<PACK>(average + channel);
    values += sum_of<PACK>(drift + channel, 0, rows, 1, threads * PACK);
    store(average + channel, values);
}
