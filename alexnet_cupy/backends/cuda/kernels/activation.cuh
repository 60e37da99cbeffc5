// The bias and the nonlinearity, for the fused activation's forward and backward kernels. A thread owns PACK channels.
// LRN also needs a halo of neighbouring channels. Each thread recomputes its halo, which is cheaper than sharing it.
// Constants: Real, PACK; the input's HEIGHT, WIDTH, CHANNELS; HAS_BIAS, ACTIVATION; RADIUS (0 without
// normalisation), COLUMN_CHANNELS; POOL and its window's SIZE, STRIDE, TOP, LEFT, OUT_HEIGHT, OUT_WIDTH.

constexpr int RELU = 1, TANH = 2, SIGMOID = 3;
constexpr int MAX_POOL = 1, AVERAGE_POOL = 2;

// Loads a pixel's PACK channels from `channel` on, and HALO more on each side. Channels outside the column are 0.
template <int HALO, class As = float, class T>
__device__ __forceinline__ Values<As, PACK + 2 * HALO> load_with_halo(const T* pixel, int channel) {
    constexpr int REACH = (HALO + PACK - 1) / PACK * PACK;
    Values<As, PACK + 2 * HALO> values{};
#pragma unroll
    for (int offset = -REACH; offset <= REACH; offset += PACK) {
        if (offset != 0 && !within(unsigned(channel) % COLUMN_CHANNELS + offset, COLUMN_CHANNELS)) continue;
        const auto pack = load<PACK, As>(pixel + channel + offset);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            if (within(HALO + offset + i, PACK + 2 * HALO)) values[HALO + offset + i] = pack[i];
    }
    return values;
}

template <int HALO>
__device__ __forceinline__ Floats<PACK + 2 * HALO> load_bias(const float* bias, int channel) {
    auto biases = HAS_BIAS ? load_with_halo<HALO>(bias, channel) : Floats<PACK + 2 * HALO>{};
    // Channels beyond the column must come out as 0, and a sigmoid gives that only for minus infinity.
#pragma unroll
    for (int i = 0; i < PACK + 2 * HALO; i++)
        if (ACTIVATION == SIGMOID && !within(channel % COLUMN_CHANNELS + i - HALO, COLUMN_CHANNELS))
            biases[i] = -__int_as_float(0x7f800000);
    return biases;
}

// Section 3.1. Unlike fmaxf, this lets a NaN through, so that a run which diverges is noticed.
__device__ __forceinline__ float relu(float x) { return x <= 0 ? 0 : x; }

template <int N>
__device__ __forceinline__ Floats<N> activate(Floats<N> x, const Floats<N>& bias) {
    if (HAS_BIAS || ACTIVATION == SIGMOID) x += bias;
#pragma unroll
    for (int i = 0; i < N; i++) {
        if (ACTIVATION == RELU) x[i] = relu(x[i]);
        if (ACTIVATION == TANH) x[i] = tanhf(x[i]);
        if (ACTIVATION == SIGMOID) x[i] = 1 / (1 + expf(-x[i]));
    }
    return x;
}

// Counts the pixels of a pooling window that are not padding.
__device__ __forceinline__ int pixels_in_window(int out_y, int out_x) {
    const int top = out_y * STRIDE - TOP, left = out_x * STRIDE - LEFT;
    return (min(top + SIZE, HEIGHT) - max(top, 0)) * (min(left + SIZE, WIDTH) - max(left, 0));
}
