// Section 3.2: concatenates the two columns' channels, and splits them again.
// Constants: Real, HALF (one column's channels), PACK.

extern "C" __global__ void concat_halves(
    unsigned threads, const Real* __restrict__ first, const Real* __restrict__ second, Real* __restrict__ whole
) {
    unsigned flat = thread_number();
    if (flat >= threads) return;
    const int channel = take_axis(flat, HALF / PACK) * PACK, column = take_axis(flat, 2), pixel = flat;
    store(whole + thread_number() * PACK, load<PACK, Real>((column ? second : first) + pixel * HALF + channel));
}

extern "C" __global__ void take_half(
    unsigned threads, const Real* __restrict__ whole, int column, const Real* __restrict__ addend, Real* __restrict__ out
) {
    unsigned flat = thread_number();
    if (flat >= threads) return;
    const int channel = take_axis(flat, HALF / PACK) * PACK, pixel = flat;
    auto values = load<PACK>(whole + (2 * pixel + column) * HALF + channel);
    if (addend) values += load<PACK>(addend + thread_number() * PACK);
    store(out + thread_number() * PACK, values);
}
