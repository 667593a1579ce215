// From stored bytes to the network's input.
#include "random.cuh"
#include "shape.cuh"
#include "share.cuh"

template <class T>
struct GatherArguments {
    Feed feed;
    const uint8_t* images;
    T* output;
    int batch;
    Shape stored, input;
    RandomStream random;
    Share share;
    float sigma, fraction;
    float mean[3], deviation[3];
};

// One thread a pixel: crop, mirror, scale, noise and normalisation.
template <class T>
DEVICE void gather(const GatherArguments<T>& a) {
    const unsigned index = grid_thread_index();
    if (index >= a.batch * a.input.height * a.input.width) return;
    const int channels = a.input.channels;
    const Pixel pixel = a.input.pixel_of(index * channels);
    const Sample sample = a.feed.current_samples(a.batch)[pixel.image];
    const int column = sample.mirror ? a.input.width - 1 - pixel.x : pixel.x;
    const int y =
        min(max((a.stored.height - a.input.height) / 2 + sample.shift_y + pixel.y, 0), a.stored.height - 1);
    const int x =
        min(max((a.stored.width - a.input.width) / 2 + sample.shift_x + column, 0), a.stored.width - 1);
    const uint8_t* source =
        a.images + ((size_t(sample.image) * a.stored.height + y) * a.stored.width + x) * channels;

    // Salt and pepper is noise so strong that the clamp makes the pixel white or black.
    float noise[3] = {};
    if (sample.noise != CLEAN) {
        const uint32_t earlier = a.share.batch(a.feed.state) * a.batch * a.input.height * a.input.width;
        const uint4 words = a.random.draw(earlier + index, 0, a.feed.state->step);
        if (sample.noise == GAUSSIAN) {
            const float2 first = normal_pair(words.x, words.y), second = normal_pair(words.z, words.w);
            noise[0] = a.sigma * first.x, noise[1] = a.sigma * first.y, noise[2] = a.sigma * second.x;
        } else if (const float drawn = unit_interval(words.x); drawn < a.fraction) {
            noise[0] = noise[1] = noise[2] = drawn < 0.5f * a.fraction ? -1.0f : 1.0f;
        }
    }
    UNROLL
    for (int channel = 0; channel < 3; ++channel) {
        if (channel >= channels) break;
        const float value = fminf(fmaxf(source[channel] / 255.0f + noise[channel], 0.0f), 1.0f);
        store<1>(a.output + index * channels + channel, {(value - a.mean[channel]) / a.deviation[channel]});
    }
}
KERNEL_PER_PRECISION(gather, GatherArguments)
