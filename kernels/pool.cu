// Pooling and its gradients. One thread writes 8 channels of one pixel, so nothing is scattered.
#include "floats.cuh"
#include "shape.cuh"

template <class T>
struct PoolArguments {
    T *large, *small;
    uint8_t* winners;
    int batch;
    Shape large_shape, small_shape;
    Window window;
    // What each tap adds to a maximum, as a share of its value: zero, or one over the number of taps.
    float tap_share;
};

using Taps = Packed<uint8_t, 8>;

// The elements of a result that this thread writes.
struct Share {
    unsigned offset;
    Pixel pixel;
    int channel;

    DEVICE Share(Shape result)
        : offset(8 * grid_thread_index()),
          pixel(result.pixel_of(offset)),
          channel(offset % result.channels) {}
};

template <class T>
DEVICE void max_pool(const PoolArguments<T>& a) {
    const Share share(a.small_shape);
    if (share.pixel.image >= a.batch) return;
    const Pixel corner = a.window.corner(share.pixel);
    Floats<8> best = {}, sum = {};
    Taps taps = {};
    bool first = true;
    for (int y = 0; y < a.window.size; ++y) {
        for (int x = 0; x < a.window.size; ++x) {
            const Pixel pixel = corner + Pixel{0, y, x};
            if (!a.large_shape.covers(pixel)) continue;
            const Floats<8> run = load<8>(a.large + a.large_shape.offset(pixel) + share.channel);
            UNROLL
            for (int i = 0; i < 8; ++i) {
                if (first || run[i] > best[i]) best[i] = run[i], taps.items[i] = y * a.window.size + x;
            }
            sum += run;
            first = false;
        }
    }
    if (a.tap_share != 0.0f) {
        UNROLL
        for (int i = 0; i < 8; ++i) best[i] += a.tap_share * sum[i];
    }
    store(a.small + share.offset, best);
    if (a.winners) *reinterpret_cast<Taps*>(a.winners + share.offset) = taps;
}
KERNEL_PER_PRECISION(max_pool, PoolArguments)

template <class T>
DEVICE void max_pool_gradient(const PoolArguments<T>& a) {
    const Share share(a.large_shape);
    if (share.pixel.image >= a.batch) return;
    const auto [size, stride, padding] = a.window;
    const int padded_y = share.pixel.y + padding, padded_x = share.pixel.x + padding;
    const int last_y = min(padded_y / stride, a.small_shape.height - 1);
    const int last_x = min(padded_x / stride, a.small_shape.width - 1);
    Floats<8> sum = {};
    for (int y = last_y; y >= 0 && padded_y - y * stride < size; --y) {
        for (int x = last_x; x >= 0 && padded_x - x * stride < size; --x) {
            const int offset = a.small_shape.offset({share.pixel.image, y, x}) + share.channel;
            const int tap = (padded_y - y * stride) * size + padded_x - x * stride;
            const Floats<8> run = load<8>(a.small + offset);
            const Taps taps = *reinterpret_cast<const Taps*>(a.winners + offset);
            UNROLL
            for (int i = 0; i < 8; ++i) sum[i] += taps.items[i] == tap ? run[i] : 0.0f;
            if (a.tap_share != 0.0f) {
                UNROLL
                for (int i = 0; i < 8; ++i) sum[i] += a.tap_share * run[i];
            }
        }
    }
    store(a.large + share.offset, sum);
}
KERNEL_PER_PRECISION(max_pool_gradient, PoolArguments)

DEVICE Floats<8> over_pixels(Floats<8> run, Shape map) {
    UNROLL
    for (int i = 0; i < 8; ++i) run[i] /= map.height * map.width;
    return run;
}

template <class T>
DEVICE void average_pool(const PoolArguments<T>& a) {
    const Share share(a.small_shape);
    if (share.pixel.image >= a.batch) return;
    const T* first = a.large + a.large_shape.offset(share.pixel) + share.channel;
    Floats<8> sum = {};
    for (int pixel = 0; pixel < a.large_shape.height * a.large_shape.width; ++pixel) {
        sum += load<8>(first + pixel * a.large_shape.channels);
    }
    store(a.small + share.offset, over_pixels(sum, a.large_shape));
}
KERNEL_PER_PRECISION(average_pool, PoolArguments)

template <class T>
DEVICE void average_pool_gradient(const PoolArguments<T>& a) {
    const Share share(a.large_shape);
    if (share.pixel.image >= a.batch) return;
    const Floats<8> run = load<8>(a.small + share.pixel.image * a.small_shape.channels + share.channel);
    store(a.large + share.offset, over_pixels(run, a.large_shape));
}
KERNEL_PER_PRECISION(average_pool_gradient, PoolArguments)
