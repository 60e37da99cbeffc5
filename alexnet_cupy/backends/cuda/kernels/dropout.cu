// Dropout (section 4.2). The mask is a function of the step and the unit, so the backward pass generates it again.
// Constants: Real, PIXELS, CHANNELS, PACK.

// Philox4x32-10, with the same results as `philox.py`.
__device__ __forceinline__ Values<unsigned, 4> philox(unsigned key_a, unsigned key_c, Values<unsigned, 4> counter) {
#pragma unroll
    for (int round = 0; round < 10; round++) {
        const unsigned long long first = 0xD2511F53ull * counter[0], second = 0xCD9E8D57ull * counter[2];
        counter = {{
            unsigned(second >> 32) ^ counter[1] ^ key_a, unsigned(second),
            unsigned(first >> 32) ^ counter[3] ^ key_c, unsigned(first),
        }};
        key_a += 0x9E3779B9;
        key_c += 0xBB67AE85;
    }
    return counter;
}

extern "C" __global__ void dropout(
    unsigned threads,
    unsigned threshold, unsigned seed, unsigned purpose, unsigned layer, const unsigned* __restrict__ step,
    int first_image, int first_channel, int all_channels,
    float gain,
    const Real* __restrict__ x,
    Real* __restrict__ y
) {
    unsigned flat = thread_number();
    if (flat >= threads) return;
    const int channel = take_axis(flat, CHANNELS / PACK) * PACK, pixel = take_axis(flat, PIXELS);
    const unsigned image = first_image + flat, first_unit = pixel * all_channels + first_channel + channel;

    auto values = load<PACK>(x + thread_number() * PACK);
    Values<unsigned, 4> words{};
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const unsigned unit = first_unit + i;  // four units share a counter
        if (i % 4 == 0 && threshold) words = philox(seed, purpose, {{unit / 4, image, *step, layer}});
        const unsigned word = unit & 2 ? (unit & 1 ? words[3] : words[2]) : (unit & 1 ? words[1] : words[0]);
        values[i] *= word >= threshold ? gain : 0;
    }
    store(y + thread_number() * PACK, values);
}
