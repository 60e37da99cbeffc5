// In a block of (BLOCK_WIDTH, BLOCK_LANES) threads, the sum over threadIdx.y. Lane 0 gets the result.
template <int BLOCK_WIDTH, int BLOCK_LANES, int N>
__device__ __forceinline__ Floats<N> sum_over_lanes(Floats<N> own) {
    __shared__ float shared[N][BLOCK_LANES][BLOCK_WIDTH];
#pragma unroll
    for (int i = 0; i < N; i++) shared[i][threadIdx.y][threadIdx.x] = own[i];
    __syncthreads();
    if (threadIdx.y == 0) {
        for (int lane = 1; lane < BLOCK_LANES; lane++) {
#pragma unroll
            for (int i = 0; i < N; i++) own[i] += shared[i][lane][threadIdx.x];
        }
    }
    return own;
}
