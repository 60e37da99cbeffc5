// Mirrors a convolution's weights for its input gradient:
// (group, strip number, value, filter) becomes (group, value, strip number reversed, filter).
// Constants: Real, PACK.

extern "C" __global__ void flip(
    unsigned threads, int size, int strip, int filter_packs, const Real* __restrict__ weights, Real* __restrict__ flipped
) {
    unsigned index = thread_number();
    if (index >= threads) return;
    const int pack = take_axis(index, filter_packs), number = size - 1 - take_axis(index, size);
    const int value = take_axis(index, strip), group = index;
    const int source = ((group * size + number) * strip + value) * filter_packs + pack;
    store(flipped + thread_number() * PACK, load<PACK, Real>(weights + source * PACK));
}
