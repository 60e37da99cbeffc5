// Section 5's update, which also writes the 16-bit weights that the next step's products read.
// Constants: Real, PACK.

extern "C" __global__ void update(
    unsigned threads,
    float rate_factor, float momentum, float weight_decay,
    const double* __restrict__ rate,
    const float* __restrict__ loss_scale,
    const int* __restrict__ overflow,
    const float* __restrict__ gradient,
    float* __restrict__ velocity,
    float* __restrict__ weights,
    Real* __restrict__ rounded
) {
    if (thread_number() >= threads || overflow[0] || overflow[1]) return;
    const unsigned first = thread_number() * PACK;
    const float step_size = float(*rate) * rate_factor, unscale = 1 / *loss_scale;
    const auto g = load<PACK>(gradient + first);
    auto v = load<PACK>(velocity + first), w = load<PACK>(weights + first);
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        v[i] = momentum * v[i] - step_size * (weight_decay * w[i] + unscale * g[i]);
        w[i] += v[i];
    }
    store(velocity + first, v);
    store(weights + first, w);
    if (rounded) store(rounded + first, w);
}
