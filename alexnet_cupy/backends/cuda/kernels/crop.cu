// Section 4.1: cuts crops out of cached photos, as bytes. `augment` then makes them the network's input.
// Constants: SIDE, CROP, PACK.

extern "C" __global__ void crop(
    unsigned threads,
    const unsigned char* __restrict__ photos,
    const int* __restrict__ windows,  // per crop: its photo's row, top, left
    unsigned char* __restrict__ crops
) {
    unsigned flat = thread_number();
    if (flat >= threads) return;
    const int first = take_axis(flat, CROP * 3 / PACK) * PACK, y = take_axis(flat, CROP);
    const int* window = windows + 3 * flat;
    const unsigned char* photo = photos + size_t(window[0]) * (SIDE * SIDE * 3);
    const unsigned char* line = photo + ((window[1] + y) * SIDE + window[2]) * 3;

    // A crop may start at any byte, so the loads cannot be packed.
    Values<unsigned char, PACK> values;
#pragma unroll
    for (int i = 0; i < PACK; i++) values[i] = line[first + i];
    store(crops + thread_number() * PACK, values);
}
