// Helpers for the batch normalisation kernels. `backends/cpu/batch_norm.py` has the formulas.
// A block takes BLOCK_PACKS packs of one image's channels, and LANES threads share out each pack's pixels.
// Constants: Real, HEIGHT, WIDTH, CHANNELS, PACK, BLOCK_PACKS, LANES.

constexpr int PIXELS = HEIGHT * WIDTH;

struct Place {
    int image, channel;

    // The offset in the feature maps, and the offset in an array with one row of channels per image or group.
    __device__ int at(int pixel) const { return (image * PIXELS + pixel) * CHANNELS + channel; }
    __device__ int in_row(int row) const { return row * CHANNELS + channel; }
};

__device__ __forceinline__ Place thread_place() {
    unsigned flat = blockIdx.x;
    const int pack = take_axis(flat, CHANNELS / PACK / BLOCK_PACKS) * BLOCK_PACKS + threadIdx.x;
    return {int(flat), pack * PACK};
}

// u = (x - mean) * inverse_deviation.
struct Standardiser {
    Floats<PACK> mean, inverse_deviation;

    __device__ Standardiser(const float* means, const float* variances, int offset, float epsilon)
        : mean(load<PACK>(means + offset)), inverse_deviation(load<PACK>(variances + offset)) {
#pragma unroll
        for (int i = 0; i < PACK; i++) inverse_deviation[i] = rsqrtf(inverse_deviation[i] + epsilon);
    }

    __device__ Floats<PACK> operator()(Floats<PACK> x) const {
#pragma unroll
        for (int i = 0; i < PACK; i++) x[i] = (x[i] - mean[i]) * inverse_deviation[i];
        return x;
    }
};
