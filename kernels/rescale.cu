// Brings rows to one length, and the gradient of that. One warp takes one row, and reads it twice: the second
// time from its cache.
#include "feed.cuh"
#include "reduce.cuh"

template <class In, class Out = In>
struct RescaleArguments {
    StepState* state;
    const In *input, *output_gradient;
    // The output, or the input's gradient, which may lie where the output's does.
    Out* result;
    int rows, width;
    float length, smallest_length;
};

// The offsets of a lane's runs of 8.
struct LaneRuns {
    int first, end;

    DEVICE LaneRuns(int rows, int width) {
        const int row = min(int(grid_thread_index() / 32), rows);
        first = row * width + 8 * lane_index(), end = min(row + 1, rows) * width;
    }

    template <class Visit>
    DEVICE void each(Visit visit) const {
        for (int offset = first; offset < end; offset += 8 * 32) visit(offset);
    }
};

DEVICE float dot(const Floats<8>& left, const Floats<8>& right) {
    float sum = 0.0f;
    UNROLL
    for (int i = 0; i < 8; ++i) sum += left[i] * right[i];
    return sum;
}

template <class In, class Out>
DEVICE void rescale(const RescaleArguments<In, Out>& a) {
    const LaneRuns runs(a.rows, a.width);
    float squares = 0.0f;
    runs.each([&](int offset) {
        const Floats<8> run = load<8>(a.input + offset);
        squares += dot(run, run);
    });
    const float factor = a.length / fmaxf(sqrtf(warp_reduce(squares)), a.smallest_length);
    runs.each([&](int offset) {
        Floats<8> run = load<8>(a.input + offset);
        UNROLL
        for (int i = 0; i < 8; ++i) run[i] *= factor;
        store(a.result + offset, run);
    });
}
KERNEL_PER_PRECISION(rescale, RescaleArguments)

template <class T>
using FilterArguments = RescaleArguments<float, T>;
TYPED_KERNELS(rescale_filters, BLOCK, 2, FilterArguments, rescale)

template <class T>
DEVICE void rescale_gradient(const RescaleArguments<T>& a) {
    const LaneRuns runs(a.rows, a.width);
    float squares = 0.0f, along = 0.0f;
    runs.each([&](int offset) {
        const Floats<8> run = load<8>(a.input + offset);
        squares += dot(run, run), along += dot(run, load<8>(a.output_gradient + offset));
    });
    squares = warp_reduce(squares), along = warp_reduce(along);
    // A row of fixed length cannot move along itself.
    const float own = sqrtf(squares), share = own > a.smallest_length ? along / squares : 0.0f;
    const float factor = a.length / fmaxf(own, a.smallest_length);
    runs.each([&](int offset) {
        const Floats<8> run = load<8>(a.input + offset);
        Floats<8> gradient = load<8>(a.output_gradient + offset);
        UNROLL
        for (int i = 0; i < 8; ++i) gradient[i] = (gradient[i] - share * run[i]) * factor;
        store(a.result + offset, gradient);
        a.state->require_finite(gradient.values);
    });
}
KERNEL_PER_PRECISION(rescale_gradient, RescaleArguments)
