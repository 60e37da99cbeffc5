// Dynamic loss scaling for fp16, done on the GPU so that the host never has to synchronise.
// Constants: Part, PACK.

constexpr float MAX_LOSS_SCALE = 1 << 24;

extern "C" __global__ void flag_overflow(unsigned threads, const Part* __restrict__ gradient, int* __restrict__ flag) {
    if (thread_number() >= threads) return;
    const auto values = load<PACK>(gradient + thread_number() * PACK);
    bool finite = true;
#pragma unroll
    for (int i = 0; i < PACK; i++) finite &= bool(isfinite(values[i]));
    if (!finite) *flag = 1;  // every writer writes the same value, so their order does not matter
}

extern "C" __global__ void adjust_loss_scale(int patience, int* overflow, float* loss_scale, int* good_steps) {
    if (overflow[0] || overflow[1]) {
        *loss_scale = fmaxf(*loss_scale / 2, 1);
        *good_steps = 0;
    } else if (++*good_steps >= patience) {
        *loss_scale = fminf(*loss_scale * 2, MAX_LOSS_SCALE);
        *good_steps = 0;
    }
    overflow[0] = 0;
}
