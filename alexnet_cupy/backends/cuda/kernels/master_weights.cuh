// Loads and stores fp32 master weights, in the three forms that `backends/master_weights.py` describes.

// In fp32 there is one copy.
template <int N>
__device__ __forceinline__ Floats<N> load_master(const float* weights, const float*) { return load<N>(weights); }

template <int N>
__device__ __forceinline__ void store_master(float* weights, float*, const Floats<N>& w) { store(weights, w); }

// In fp16 the products read a rounded copy.
template <int N>
__device__ __forceinline__ Floats<N> load_master(const __half*, const float* master) { return load<N>(master); }

template <int N>
__device__ __forceinline__ void store_master(__half* rounded, float* master, const Floats<N>& w) {
    store(rounded, w);
    store(master, w);
}

// In bf16 the products read the top 16 bits, rounded to nearest. The bottom 16 bits are the signed difference.
template <int N>
__device__ __forceinline__ Floats<N> load_master(const __nv_bfloat16* top, const short* bottom) {
    auto w = load<N>(top);
    const auto difference = load<N, int>(bottom);
#pragma unroll
    for (int i = 0; i < N; i++) w[i] = __uint_as_float(__float_as_uint(w[i]) + difference[i]);
    return w;
}

template <int N>
__device__ __forceinline__ void store_master(__nv_bfloat16* top, short* bottom, const Floats<N>& w) {
    Values<unsigned, N> bits, top_bits;
#pragma unroll
    for (int i = 0; i < N; i++) {
        bits[i] = w[i] == w[i] ? __float_as_uint(w[i]) : 0x7fc00000;  // the GPU's default NaN would round up to a zero
        top_bits[i] = (bits[i] + 0x8000) >> 16;
    }
    store(reinterpret_cast<unsigned short*>(top), top_bits);
    store(reinterpret_cast<unsigned short*>(bottom), bits);
}
