// Mirrors a convolution's weights for its input gradient:
// (group, strip number, value, filter) becomes (group, value, strip number reversed, filter).
// Constants: Real, PACK.

extern "C" __global__ void flip(
    unsigned threads, int size, int strip, int filter_packs, const Real* __restrict__ weights, Real* __restrict__ flipped
) {
    unsigned flat = thread_number();
    if (flat >= threads) return;
    const int pack = take_axis(flat, filter_packs), number = size - 1 - take_axis(flat, size);
    const int value = take_axis(flat, strip), group = flat;
    const int source = ((group * size + number) * strip + value) * filter_packs + pack;
    store(flipped + thread_number() * PACK, load<PACK, Real>(weights + source * PACK));
}
