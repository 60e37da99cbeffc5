// Section 3.5: the softmax, the loss, its gradient and the label's rank. One block per image.

// Reduces a value over the block. Every thread gets the result.
template <class Combine>
__device__ __forceinline__ float over_block(float value, Combine combine) {
    __shared__ float warps[THREADS / 32];
    for (int distance = 16; distance; distance /= 2) value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = warps[0];
    for (int warp = 1; warp < THREADS / 32; warp++) value = combine(value, warps[warp]);
    __syncthreads();  // before the next call writes `warps` again
    return value;
}

struct Larger { __device__ float operator()(float a, float b) const { return fmaxf(a, b); } };
struct Sum { __device__ float operator()(float a, float b) const { return a + b; } };

extern "C" __global__ void softmax_loss(
    int classes, int pitch,
    float smoothing,
    const float* __restrict__ logits,
    const int* __restrict__ labels,
    const int* __restrict__ count,  // the number of real images here, and the divisor of their summed gradient
    const float* __restrict__ loss_scale,
    float* __restrict__ probabilities,
    float* __restrict__ scores,
    float* __restrict__ gradient
) {
    const int image = blockIdx.x, label = labels[image];
    const float* z = logits + image * pitch;
    const float label_logit = z[label];

    // The rank comes from counting the classes that the label beats, so a NaN never counts as correct.
    float largest = label_logit, beaten = 0, lead = 0, total = 0;
    for (int c = threadIdx.x; c < classes; c += THREADS) {
        largest = fmaxf(largest, z[c]);
        beaten += z[c] < label_logit || (z[c] == label_logit && c > label);
        lead += (label_logit - z[c]) / classes;
    }
    largest = over_block(largest, Larger{});
    beaten = over_block(beaten, Sum{});
    lead = smoothing ? over_block(lead, Sum{}) : 0;  // the label's logit minus the mean logit
    for (int c = threadIdx.x; c < classes; c += THREADS) total += expf(z[c] - largest);
    total = over_block(total, Sum{});

    for (int c = threadIdx.x; c < pitch; c += THREADS) {
        const float p = c < classes ? expf(z[c] - largest) / total : 0;
        if (c < classes) probabilities[image * classes + c] = p;
        const float target = c < classes ? (1 - smoothing) * (c == label) + smoothing / classes : 0;
        if (gradient) gradient[image * pitch + c] = image < count[0] ? (p - target) * *loss_scale / count[1] : 0;
    }
    if (threadIdx.x == 0) {
        scores[2 * image] = logf(total) - (label_logit - largest) + smoothing * lead;
        scores[2 * image + 1] = classes - 1 - beaten;
    }
}
