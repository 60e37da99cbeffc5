// Adds up a gradient's partial sums. Replicas need the total before their all-reduce.
// `parts` is (gridDim.y, count, pitch). LANES threads share each sum.
// Constants: Part, PACK, LANES.
#include "sums.cuh"

extern "C" __global__ void sum_parts(int count, int pitch, const Part* __restrict__ parts, float* __restrict__ total) {
    const int first = thread_number() * PACK, group = blockIdx.y;
    auto sum = sum_of<PACK>(parts + group * count * pitch + first, threadIdx.y, first < pitch ? count : 0, LANES, pitch);
    if (LANES > 1) sum = sum_over_lanes<THREADS / LANES, LANES>(sum, threadIdx.x, threadIdx.y);
    if (first < pitch && threadIdx.y == 0) store(total + group * pitch + first, sum);
}
