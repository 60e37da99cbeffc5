// Reductions in a fixed order. Atomic additions would make runs differ.

// Sums every `step`-th row from `first` up to `end`. The rows are `pitch` values apart.
template <int N, class T>
__device__ __forceinline__ Floats<N> sum_of(const T* rows, int first, int end, int step, int pitch) {
    Floats<N> sum{};
#pragma unroll 8
    for (int row = first; row < end; row += step) sum += load<N>(rows + row * pitch);
    return sum;
}

// A block holds SUMS sums, each shared among BLOCK_LANES threads. StreamHandle 0 gets the result.
template <int SUMS, int BLOCK_LANES, int N>
__device__ __forceinline__ Floats<N> sum_over_lanes(Floats<N> partial, int sum, int lane) {
    __shared__ float shared[N][BLOCK_LANES][SUMS];
    if (lane < BLOCK_LANES) {
#pragma unroll
        for (int i = 0; i < N; i++) shared[i][lane][sum] = partial[i];
    }
    __syncthreads();
    if (lane == 0) {
        for (int other = 1; other < BLOCK_LANES; other++) {
#pragma unroll
            for (int i = 0; i < N; i++) partial[i] += shared[i][other][sum];
        }
    }
    return partial;
}
