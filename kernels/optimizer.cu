// The optimizers, in one pass over the flat buffers that also writes the bf16 weights.
#include "feed.cuh"
#include "reduce.cuh"

struct ClipArguments {
    StepState* state;
    Partials partials;
    const float* gradients;
    float* factor;
    int elements;
    float scale, limit, epsilon;
};

// Finds what the update has to multiply the gradients by: `scale`, or less where that leaves them too long.
DEVICE void find_factor(const ClipArguments& a) {
    float squares = 0.0f;
    for (unsigned offset = 4 * grid_thread_index(); offset < a.elements; offset += 4 * gridDim.x * BLOCK) {
        const Floats<4> run = load<4>(a.gradients + offset);
        UNROLL
        for (int i = 0; i < 4; ++i) squares += run[i] * run[i];
    }
    squares = block_reduce(squares);
    if (threadIdx.x == 0) a.partials.sums[blockIdx.x] = squares;
    if (!arrives_last(a.partials.arrivals, gridDim.x)) return;
    squares = 0.0f;
    for (int block = threadIdx.x; block < gridDim.x; block += BLOCK)
        squares += __ldcg(a.partials.sums + block);
    squares = block_reduce(squares);
    if (threadIdx.x != 0) return;
    a.state->require_finite<1>({squares});
    *a.factor = a.scale * fminf(a.limit / (a.scale * sqrtf(squares) + a.epsilon), 1.0f);
}
KERNEL(clip, BLOCK, 4, ClipArguments, find_factor)

// Which state is present says which optimizer it is: see `Update` in `src/tape/instruction.rs`.
struct UpdateArguments {
    Feed feed;
    unsigned* arrivals;
    const float* gradients;
    float* weights;
    bf16* rounded;
    float *first, *second, *peak, *velocity, *rate_memory;
    int elements, decayed;
    // One minus each decay rate, rounded after the subtraction.
    float first_share, second_share, memory_share;
    float delta, momentum, weight_decay;
    // What the gradients are multiplied by: the factor from `clip`, or without one the scale.
    const float* factor;
    float scale;
};

DEVICE void store_weights(float* exact, bf16* rounded, unsigned offset, const Floats<4>& run) {
    store(exact + offset, run);
#if HAS_BF16
    if (rounded) store(rounded + offset, run);
#endif
}

DEVICE void update_run(const UpdateArguments& a, const StepRates& rates, float factor, unsigned offset) {
    const auto read = [&](const float* state) { return state ? load<4>(state + offset) : Floats<4>{}; };
    const Floats<4> gradients = load<4>(a.gradients + offset);
    Floats<4> weights = load<4>(a.weights + offset), first = load<4>(a.first + offset);
    Floats<4> second = read(a.second), peak = read(a.peak), velocity = read(a.velocity),
              memory = read(a.rate_memory);
    const float decay = offset < a.decayed ? a.weight_decay : 0.0f;
    UNROLL
    for (int i = 0; i < 4; ++i) {
        const float gradient = fmaf(decay, weights[i], gradients[i] * factor);
        if (!a.second) {
            first[i] = a.momentum * first[i] + gradient;
            weights[i] -= rates.rate * first[i];
            continue;
        }
        first[i] += a.first_share * (gradient - first[i]);
        second[i] += a.second_share * (gradient * gradient - second[i]);
        const float direction = first[i] * rates.first_correction;
        if (!a.velocity) {
            weights[i] -= rates.rate * direction / (sqrtf(second[i] * rates.second_correction) + a.delta);
            continue;
        }
        peak[i] = fmaxf(peak[i], second[i]);
        float rate = rates.rate * rsqrtf(peak[i] + a.delta);
        if (a.rate_memory) {
            memory[i] += a.memory_share * (rate - memory[i]);
            rate = fminf(rate, memory[i]);
        }
        const float change = -rate * direction;
        velocity[i] = a.momentum * velocity[i] + change;
        weights[i] += change + a.momentum * velocity[i];
    }
    const auto write = [&](float* state, const Floats<4>& run) {
        if (state) store(state + offset, run);
    };
    store_weights(a.weights, a.rounded, offset, weights);
    store(a.first + offset, first);
    write(a.second, second), write(a.peak, peak), write(a.velocity, velocity), write(a.rate_memory, memory);
}

// The kernels that wrote the gradients have already marked the step failed if one is not finite.
DEVICE void update_all(const UpdateArguments& a) {
    StepState* state = a.feed.state;
    if (!state->failed) {
        const StepRates rates = a.feed.rates[state->slot];
        const float factor = a.factor ? *a.factor : a.scale;
        for (unsigned offset = 4 * grid_thread_index(); offset < a.elements;
             offset += 4 * gridDim.x * BLOCK) {
            update_run(a, rates, factor, offset);
        }
    }
    if (arrives_last(a.arrivals, gridDim.x) && threadIdx.x == 0) ++state->step, ++state->slot;
}
KERNEL(update, BLOCK, 4, UpdateArguments, update_all)

struct SettleArguments {
    const float *weights, *velocity;
    float* settled;
    bf16* rounded;
    int elements;
    float momentum;
};

DEVICE void settle_run(const SettleArguments& a) {
    const unsigned offset = 4 * grid_thread_index();
    if (offset >= a.elements) return;
    Floats<4> weights = load<4>(a.weights + offset);
    const Floats<4> velocity = load<4>(a.velocity + offset);
    UNROLL
    for (int i = 0; i < 4; ++i) weights[i] -= a.momentum * velocity[i];
    store_weights(a.settled, a.rounded, offset, weights);
}
KERNEL(settle, BLOCK, 4, SettleArguments, settle_run)
