// Section 3.3: local response normalisation (LRN), forward and backward. `reference.py` derives the gradient.
#include "activation.cuh"

// Sums, for each channel, the channels within RADIUS of it. The result's halo is narrower by RADIUS.
template <int N>
__device__ __forceinline__ Floats<N - 2 * RADIUS> neighbour_sums(const Floats<N>& values) {
    Floats<N - 2 * RADIUS> sums;
#pragma unroll
    for (int i = 0; i < N - 2 * RADIUS; i++) {
        // Pairs start at an even channel, so several sums share them and the compiler adds each pair only once.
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

// b = a d^-beta. `a` comes with a halo.
__device__ __forceinline__ Floats<PACK> lrn(const Floats<PACK + 2 * RADIUS>& a, float k, float alpha, float beta) {
    const auto d = denominators(a, k, alpha);
    Floats<PACK> b;
#pragma unroll
    for (int i = 0; i < PACK; i++) b[i] = RADIUS ? a[RADIUS + i] * __powf(d[i], -beta) : a[i];
    return b;
}

// da = db d^-beta - 2 alpha beta a * (sum over the neighbours of db b / d).
// That takes two sums over neighbours. Either `a` and `db` come with halos for them, or `widen` adds one for each.
template <int A, int N, class Widen>
__device__ __forceinline__ Floats<PACK> lrn_backward(
    const Floats<A>& a, const Floats<N>& db, Widen widen, float k, float alpha, float beta
) {
    const auto d = denominators(widen(a), k, alpha);
    Floats<N> steeper, shares;
#pragma unroll
    for (int i = 0; i < N; i++) {
        steeper[i] = db[i] * __powf(d[i], -beta - 1);
        shares[i] = steeper[i] * a[(A - N) / 2 + i];
    }
    const auto neighbours = neighbour_sums(widen(shares));
    Floats<PACK> da;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const int centre = (N - PACK) / 2 + i;
        da[i] = RADIUS ? steeper[centre] * d[centre] - 2 * alpha * beta * a[(A - PACK) / 2 + i] * neighbours[i] : db[i];
    }
    return da;
}
