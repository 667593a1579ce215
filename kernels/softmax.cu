// The cross-entropy of a row of logits, with its gradient or with the best class.
//
// A block holds one part (blockIdx.x) of one sample's row (blockIdx.y) in registers. `softmax_parts` sums
// each part up against its own largest logit, and the kernel after it joins those summaries. So the gradient
// takes two reads of the logits, or one if the row is a single part, and a score takes one.
#include "feed.cuh"
#include "reduce.cuh"

constexpr int RUNS = 4, PART = RUNS * 8 * BLOCK;

struct Summary {
    // `sum` is that of exp(logit - largest).
    float largest, sum;
    uint32_t best;

    DEVICE float cross_entropy(float logit) const { return logf(sum) - (logit - largest); }
};

struct Score {
    uint32_t named;
    float cross_entropy;
};

// The logit of a sample's own class after the margin, and its derivative by the logit before.
struct Target {
    float logit, slope;
};

// `CosineMargin` in `src/tape/head.rs`. With an infinite threshold and no shift it changes nothing.
struct Margin {
    float scale, threshold, shift, cosine, sine, smallest_squared_sine;

    DEVICE Target apply(float logit) const {
        const float own = logit / scale;
        if (!(own > threshold)) return {logit - scale * shift, 1.0f};
        const float square = (1.0f - own) * (1.0f + own), root = sqrtf(fmaxf(square, smallest_squared_sine));
        return {scale * (own * cosine - root * sine),
                square > smallest_squared_sine ? cosine + sine * own / root : cosine};
    }
};

template <class T>
struct SoftmaxArguments {
    Feed feed;
    const T* logits;
    T* gradient;
    Summary* summaries;
    float* cross_entropies;
    Score* scores;
    int batch, classes, pitch, parts;
    float weight;
    Margin margin;

    DEVICE int label() const { return feed.current_samples(batch)[blockIdx.y].label; }
    DEVICE int row() const { return blockIdx.y * pitch; }
    DEVICE Target target() const { return margin.apply(load<1>(logits + row() + label())[0]); }
};

// The lowest of the threads' positions, which are small enough for a float. Some thread must have one.
DEVICE uint32_t first_of_block(float position) { return uint32_t(-block_reduce(-position, Largest{})); }

// A thread's share of its block's part. Padding is -infinity, and a logit that is not finite is NaN.
struct Share {
    Floats<8> runs[RUNS];
    const int end;

    static DEVICE int offset(int run) { return (run * BLOCK + threadIdx.x) * 8; }
    static DEVICE int column(int run) { return blockIdx.x * PART + offset(run); }

    template <class T>
    DEVICE Share(const SoftmaxArguments<T>& a, int label, float target) : end(a.pitch) {
        UNROLL
        for (int run = 0; run < RUNS; ++run)
            runs[run] = load<8>(a.logits + a.row() + column(run), column(run) < end);
        each([&](int run, int i, float& logit) {
            if (column(run) + i == label) logit = target;
            logit = column(run) + i >= a.classes ? -INFINITY : isfinite(logit) ? logit : NAN;
        });
    }

    template <class Visit>
    DEVICE void each(Visit visit) {
        UNROLL
        for (int run = 0; run < RUNS; ++run) {
            if (column(run) >= end) continue;
            UNROLL
            for (int i = 0; i < 8; ++i) visit(run, i, runs[run][i]);
        }
    }

    DEVICE Summary summary(bool with_best) {
        float largest = -INFINITY, sum = 0.0f, best = PART;
        each([&](int, int, float logit) { largest = fmaxf(largest, logit); });
        largest = block_reduce(largest, Largest{});
        each([&](int, int, float logit) { sum += expf(logit - largest); });
        sum = block_reduce(sum);
        if (!with_best) return {largest, sum, 0};
        each([&](int run, int i, float logit) {
            if (logit == largest) best = fminf(best, offset(run) + i);
        });
        return {largest, sum, blockIdx.x * PART + first_of_block(best)};
    }
};

template <class T>
DEVICE Summary join_summaries(const SoftmaxArguments<T>& a) {
    const Summary* parts = a.summaries + blockIdx.y * a.parts;
    float largest = -INFINITY, sum = 0.0f, best = a.parts - 1;
    for (int part = threadIdx.x; part < a.parts; part += BLOCK) largest = fmaxf(largest, parts[part].largest);
    largest = block_reduce(largest, Largest{});
    for (int part = threadIdx.x; part < a.parts; part += BLOCK) {
        sum += parts[part].sum * expf(parts[part].largest - largest);
        if (parts[part].largest == largest) best = fminf(best, part);
    }
    sum = block_reduce(sum);
    return {largest, sum, a.scores ? parts[first_of_block(best)].best : 0};
}

template <class T>
DEVICE void softmax_parts(const SoftmaxArguments<T>& a) {
    const Summary summary = Share(a, a.label(), a.target().logit).summary(a.scores);
    if (threadIdx.x == 0) a.summaries[blockIdx.y * a.parts + blockIdx.x] = summary;
}
KERNEL_PER_PRECISION(softmax_parts, SoftmaxArguments)

template <class T>
DEVICE void softmax_gradient(const SoftmaxArguments<T>& a) {
    const int label = a.label();
    const Target target = a.target();
    Share share(a, label, target.logit);
    const Summary whole = a.parts == 1 ? share.summary(false) : join_summaries(a);
    const float reciprocal = 1.0f / whole.sum;
    share.each([&](int run, int i, float& value) {
        const float chance = expf(value - whole.largest) * reciprocal;
        value = a.weight * (Share::column(run) + i == label ? (chance - 1.0f) * target.slope : chance);
    });
    UNROLL
    for (int run = 0; run < RUNS; ++run) {
        if (Share::column(run) < a.pitch) store(a.gradient + a.row() + Share::column(run), share.runs[run]);
    }
    if (blockIdx.x == 0 && threadIdx.x == 0)
        a.cross_entropies[blockIdx.y] = whole.cross_entropy(target.logit);
}
KERNEL_PER_PRECISION(softmax_gradient, SoftmaxArguments)

// One block a sample.
template <class T>
DEVICE void softmax_score(const SoftmaxArguments<T>& a) {
    const Summary whole = join_summaries(a);
    if (threadIdx.x == 0) a.scores[blockIdx.y] = {whole.best, whole.cross_entropy(a.target().logit)};
}
KERNEL_PER_PRECISION(softmax_score, SoftmaxArguments)
