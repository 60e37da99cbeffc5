// Adds up partial gradients in a fixed order, where atomic additions would make runs differ.
// `parts` is (gridDim.y, count, pitch). LANES threads share each sum.
// Constants: PACK, LANES.
#include "lanes.cuh"

extern "C" __global__ void sum_parts(
    int count, int pitch, int length, const float* __restrict__ parts, float* __restrict__ total
) {
    const int first = thread_number() * PACK, group = blockIdx.y;
    Floats<PACK> sum{};
    if (first < length) {
#pragma unroll 4
        for (int part = threadIdx.y; part < count; part += LANES)
            sum += load<PACK>(parts + (group * count + part) * pitch + first);
    }
    if (LANES > 1) sum = sum_over_lanes<THREADS / LANES, LANES>(sum);
    if (first < length && threadIdx.y == 0) store(total + group * pitch + first, sum);
}
