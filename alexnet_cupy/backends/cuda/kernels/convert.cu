// Reads finished crops where the feed left them, and pads a short batch with zeros.
// Constants: Source, Real, PACK.

extern "C" __global__ void convert(
    unsigned threads, const Source* __restrict__ crops, unsigned crop_packs, Real* __restrict__ images
) {
    const unsigned index = thread_number();
    if (index >= threads) return;
    store(images + index * PACK, index < crop_packs ? load<PACK>(crops + index * PACK) : Floats<PACK>{});
}
