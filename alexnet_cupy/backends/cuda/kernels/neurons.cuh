// What the response's two directions share. A thread owns PACK channels. Normalisation also needs a halo of
// neighbouring channels, which the thread computes again for itself: cheaper than sharing them.
// Constants: Real, PACK; the input's HEIGHT, WIDTH, CHANNELS; HAS_BIAS, ACTIVATION; RADIUS (0 without
// normalisation), COLUMN_CHANNELS; POOL and its window's SIZE, STRIDE, TOP, LEFT, ROWS, COLUMNS.

constexpr int RELU = 1, TANH = 2;
constexpr int MAX_POOL = 1, AVERAGE_POOL = 2;

// A pixel's PACK channels from `channel` on, with HALO more either side. Those beyond the column are 0.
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
    return HAS_BIAS ? load_with_halo<HALO>(bias, channel) : Floats<PACK + 2 * HALO>{};
}

// Section 3.1. Unlike fmaxf, this ReLU lets a NaN through, so that a run which diverges is noticed.
template <int N>
__device__ __forceinline__ Floats<N> activate(Floats<N> x, const Floats<N>& bias) {
    if (HAS_BIAS) x += bias;
#pragma unroll
    for (int i = 0; i < N; i++) x[i] = ACTIVATION == RELU ? (x[i] <= 0 ? 0 : x[i]) : ACTIVATION == TANH ? tanhf(x[i]) : x[i];
    return x;
}

// Section 3.3: each channel's sum over those within RADIUS of it. The halo narrows by that much.
template <int N>
__device__ __forceinline__ Floats<N - 2 * RADIUS> neighbour_sums(const Floats<N>& values) {
    Floats<N - 2 * RADIUS> sums;
#pragma unroll
    for (int i = 0; i < N - 2 * RADIUS; i++) {
        // Taken in pairs from an even channel, most additions serve several sums, and the compiler makes them once.
        const int pairs_from = i + i % 2, odd_one = i % 2 ? i : i + 2 * RADIUS;
        float pairs = -0.f;
#pragma unroll
        for (int j = 0; j < 2 * RADIUS; j += 2) pairs += values[pairs_from + j] + values[pairs_from + j + 1];
        sums[i] = pairs + values[odd_one];
    }
    return sums;
}

// d = k + alpha * (sum of a^2 over the neighbouring channels).
template <int N>
__device__ __forceinline__ Floats<N - 2 * RADIUS> denominators(Floats<N> a, float k, float alpha) {
#pragma unroll
    for (int i = 0; i < N; i++) a[i] *= a[i];
    auto d = neighbour_sums(a);
#pragma unroll
    for (int i = 0; i < N - 2 * RADIUS; i++) d[i] = k + alpha * d[i];
    return d;
}

// The pixels of a pooling window that lie on the map.
__device__ __forceinline__ int pixels_in_window(int row, int column) {
    const int top = row * STRIDE - TOP, left = column * STRIDE - LEFT;
    return (min(top + SIZE, HEIGHT) - max(top, 0)) * (min(left + SIZE, WIDTH) - max(left, 0));
}
