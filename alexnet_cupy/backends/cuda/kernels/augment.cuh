// Section 4.1: subtract the mean image, crop, mirror and shift the colours.
// The source is either whole photos, or crops that are already cut.
// Constants: Pixel, IS_CROPPED, SIDE, CROP.

constexpr int SOURCE_SIDE = IS_CROPPED ? CROP : SIDE;

// One colour of the network's input at one x, from the top down.
struct Stripe {
    const Pixel* pixel;
    const float* mean;
    float shift, scale;

    __device__ Stripe from(int y) const { return {pixel + y * (SOURCE_SIDE * 3), mean + y * (SIDE * 3), shift, scale}; }

    __device__ float operator[](int y) const {
        return (float(pixel[y * (SOURCE_SIDE * 3)]) - mean[y * (SIDE * 3)] + shift) * scale;
    }
};

struct Augmentation {
    const Pixel* pixels;
    const int* views;  // per image: its row in `pixels`, top, left, mirror
    const float *lighting, *mean;
    float red_scale, green_scale, blue_scale;

    __device__ Stripe stripe(int image, int x, int colour) const {
        const int* view = views + 4 * image;
        const Pixel* source = pixels + size_t(view[0]) * (SOURCE_SIDE * SOURCE_SIDE * 3);
        const int in_line = (view[3] ? CROP - 1 - x : x) * 3 + colour;
        const int in_photo = (view[1] * SIDE + view[2]) * 3 + in_line;
        const float scale = colour == 0 ? red_scale : colour == 1 ? green_scale : blue_scale;
        return {source + (IS_CROPPED ? in_line : in_photo), mean + in_photo, lighting[3 * image + colour], scale};
    }
};
