// A specialised kernel: `augment` fused with the first layer's row-wise `im2col`, so the images are never written.
// A block makes BAND output rows of one image. It keeps their input pixels in shared memory, transposed so that
// every strip is contiguous.
// Constants: as in augment.cuh and im2col.cuh; BAND; PITCH, the distance from one x to the next in the tile.
#include "augment.cuh"

constexpr int BANDS = (OUT_HEIGHT + BAND - 1) / BAND, LINES = (BAND - 1) * STRIDE + SIZE;

extern "C" __global__ void __launch_bounds__(THREADS, 3) augment_im2col(
    const Pixel* __restrict__ pixels,
    const int* __restrict__ views,
    const float* __restrict__ lighting,
    const float* __restrict__ mean,
    float red_scale, float green_scale, float blue_scale,
    int count,
    Real* __restrict__ patches
) {
    __shared__ __align__(16) Real tile[CROP][PITCH];
    const int image = blockIdx.x / BANDS, first_y = blockIdx.x % BANDS * BAND, top = first_y * STRIDE - TOP;
    const Augmentation input{pixels, views, lighting, mean, red_scale, green_scale, blue_scale};

    for (unsigned value = threadIdx.x; value < CROP * 3 && image < count; value += THREADS) {
        const int x = value / 3, colour = value % 3;
        const Stripe stripe = input.stripe(image, x, colour).from(top);
#pragma unroll
        for (int line = 0; line < LINES; line++) tile[x][3 * line + colour] = within(top + line, CROP) ? stripe[line] : 0.f;
    }
    __syncthreads();

    // As in `im2col`, each thread writes eight values, gathered PACK at a time.
    for (unsigned first = threadIdx.x * 8; first < RUN; first += THREADS * 8) {
        Values<Real, 8> values[BAND];
#pragma unroll
        for (int i = 0; i < 8; i += PACK) {
            const int strip = (first + i) / STRIP, place = (first + i) % STRIP, x = strip - LEFT;
            const bool is_pixel = image < count && strip < RUN_STRIPS && within(x, CROP) && place < 3 * SIZE;
#pragma unroll
            for (int row = 0; row < BAND; row++) {
                Values<Real, PACK> pack{};
                if (is_pixel) pack = load<PACK, Real>(&tile[x][3 * STRIDE * row + place]);
#pragma unroll
                for (int j = 0; j < PACK; j++) values[row][i + j] = j == 0 || place + j < 3 * SIZE ? pack[j] : Real{};
            }
        }
#pragma unroll
        for (int row = 0; row < BAND; row++)
            if (first_y + row < OUT_HEIGHT) store(patches + (image * OUT_HEIGHT + first_y + row) * RUN + first, values[row]);
    }
}
