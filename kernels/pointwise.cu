// Element-by-element operations that no neighbour could absorb. One thread takes 8 elements.
#include "random.cuh"
#include "share.cuh"

template <class T>
struct BinaryArguments {
    const T *left, *right;
    T* output;
    int elements;
};

template <class T>
DEVICE void add(const BinaryArguments<T>& a) {
    const unsigned offset = 8 * grid_thread_index();
    if (offset >= a.elements) return;
    Floats<8> sum = load<8>(a.left + offset);
    sum += load<8>(a.right + offset);
    store(a.output + offset, sum);
}
KERNEL_PER_PRECISION(add, BinaryArguments)

template <class T>
DEVICE void gate(const BinaryArguments<T>& a) {
    const unsigned offset = 8 * grid_thread_index();
    if (offset >= a.elements) return;
    store(a.output + offset, gated(load<8>(a.left + offset), load<8>(a.right + offset)));
}
KERNEL_PER_PRECISION(gate, BinaryArguments)

template <class T>
struct DropoutArguments {
    const StepState* state;
    const T* input;
    T* output;
    int elements, channels;
    RandomStream random;
    Share share;
    float rate, scale;
};

template <class T>
DEVICE void dropout(const DropoutArguments<T>& a) {
    const unsigned offset = 8 * grid_thread_index();
    if (offset >= a.elements) return;
    Floats<8> run = load<8>(a.input + offset);
    const uint32_t pixel = a.share.batch(a.state) * (a.elements / a.channels) + offset / a.channels;
    UNROLL
    for (int half = 0; half < 2; ++half) {
        const uint4 drawn = a.random.draw(pixel, offset % a.channels / 4 + half, a.state->step);
        const uint32_t words[4] = {drawn.x, drawn.y, drawn.z, drawn.w};
        UNROLL
        for (int i = 0; i < 4; ++i) run[4 * half + i] *= unit_interval(words[i]) >= a.rate ? a.scale : 0.0f;
    }
    store(a.output + offset, run);
}
KERNEL_PER_PRECISION(dropout, DropoutArguments)
