// The distance terms, their mining, their gradients and the total. One block takes one sample, but in
// `loss_tally`. The kernels run in the order in which they stand here.
#include "centres.cuh"
#include "feed.cuh"
#include "reduce.cuh"

// What the kernels know of one sample. A term that does not count for it is zero.
struct SampleTerms {
    float length, centre_distance, triplet, penalty;
    // 1 if it counts in the mean of that term, else 0.
    float has_triplet, has_penalty;
};

// The loss's gradient by one sample's hinge.
struct HingeWeights {
    float triplet, penalty;
};

template <class T>
struct LossArguments {
    Feed feed;
    // One a sample, from `softmax.cu`.
    const float* cross_entropies;
    const T* embeddings;
    T* embedding_gradient;
    const float* centres;
    const uint8_t* moved;
    Mined* mined;
    float* rows;
    // Scratch with one row a sample: the features f, f minus its centre, and the gradient by f.
    float *features, *offsets, *feature_gradient;
    SampleTerms* terms;
    HingeWeights* hinge_weights;
    int batch, width;
    float softmax_weight, center_weight, triplet_weight, penalty_weight, margin, smallest_length;
    int raw_features;

    DEVICE uint32_t label(int sample) const { return feed.current_samples(batch)[sample].label; }
};

template <class T>
DEVICE void scale_features(const LossArguments<T>& a) {
    const int row = blockIdx.x * a.width;
    const auto embedding = [&](int column) { return load<1>(a.embeddings + row + column)[0]; };
    float squares = 0.0f, distance = 0.0f;
    for (int column = threadIdx.x; column < a.width; column += BLOCK)
        squares += embedding(column) * embedding(column);
    const float length = a.raw_features ? 1.0f : fmaxf(sqrtf(block_reduce(squares)), a.smallest_length);
    const float* centre = a.centres + a.label(blockIdx.x) * a.width;
    const CentreRows rows = {a.rows, a.width};
    if (threadIdx.x == 0) rows.header(blockIdx.x) = {a.label(blockIdx.x), length};
    for (int column = threadIdx.x; column < a.width; column += BLOCK) {
        rows.embedding(blockIdx.x)[column] = embedding(column);
        const float feature = embedding(column) / length, offset = feature - centre[column];
        a.features[row + column] = feature, a.offsets[row + column] = offset;
        distance += offset * offset;
    }
    distance = block_reduce(distance);
    if (threadIdx.x == 0) a.terms[blockIdx.x].length = length, a.terms[blockIdx.x].centre_distance = distance;
}
KERNEL_PER_PRECISION(scale_features, LossArguments)

// The sample with the highest score so far. A tie goes to the first sample.
struct Best {
    float score;
    uint32_t sample;

    DEVICE bool found() const { return sample != Mined::NONE; }

    DEVICE void offer(Best other) {
        if (other.found() &&
            (!found() || other.score > score || (other.score == score && other.sample < sample))) {
            *this = other;
        }
    }
};

// Each warp measures the distance to every eighth sample. Nearness is scored as a negated distance.
template <class T>
DEVICE void mine(const LossArguments<T>& a) {
    enum { POSITIVE, NEGATIVE, OUTERMOST, INNERMOST, SEARCHES };
    __shared__ Best of_warp[BLOCK / 32][SEARCHES];
    const uint32_t self = blockIdx.x, label = a.label(self);
    constexpr Best NOTHING = {0.0f, Mined::NONE};
    Best best[SEARCHES] = {NOTHING, NOTHING, NOTHING, NOTHING};
    for (uint32_t other = warp_index(); other < a.batch; other += BLOCK / 32) {
        float distance = 0.0f;
        for (int column = 4 * lane_index(); column < a.width; column += 4 * 32) {
            const Floats<4> mine = load<4>(a.features + self * a.width + column);
            const Floats<4> theirs = load<4>(a.features + other * a.width + column);
            UNROLL
            for (int i = 0; i < 4; ++i) distance += (mine[i] - theirs[i]) * (mine[i] - theirs[i]);
        }
        distance = warp_reduce(distance);
        if (a.label(other) != label) {
            best[NEGATIVE].offer({-distance, other});
            continue;
        }
        if (other != self) best[POSITIVE].offer({distance, other});
        best[OUTERMOST].offer({a.terms[other].centre_distance, other});
        best[INNERMOST].offer({-a.terms[other].centre_distance, other});
    }
    UNROLL
    for (int search = 0; search < SEARCHES; ++search) {
        if (lane_index() == 0) of_warp[warp_index()][search] = best[search];
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (int warp = 1; warp < BLOCK / 32; ++warp) {
        UNROLL
        for (int search = 0; search < SEARCHES; ++search) best[search].offer(of_warp[warp][search]);
    }
    const bool has_triplet = best[POSITIVE].found() && best[NEGATIVE].found();
    const bool has_penalty = best[INNERMOST].sample == self && best[NEGATIVE].found() && a.moved[label];
    const float triplet = best[POSITIVE].score + best[NEGATIVE].score + a.margin;
    const float penalty = 2.0f * best[OUTERMOST].score + best[INNERMOST].score + best[NEGATIVE].score;
    const bool triplet_active = has_triplet && !(triplet <= 0.0f),
               penalty_active = has_penalty && !(penalty <= 0.0f);
    SampleTerms& terms = a.terms[self];
    terms.has_triplet = has_triplet, terms.triplet = triplet_active ? triplet : 0.0f;
    terms.has_penalty = has_penalty, terms.penalty = penalty_active ? penalty : 0.0f;
    a.mined[self] = {best[POSITIVE].sample,  best[NEGATIVE].sample, best[OUTERMOST].sample,
                     best[INNERMOST].sample, triplet_active,        penalty_active};
}
KERNEL_PER_PRECISION(mine, LossArguments)

// One block, which takes the means.
template <class T>
DEVICE void loss_tally(const LossArguments<T>& a) {
    const auto total = [&](float SampleTerms::* term) {
        float sum = 0.0f;
        for (int sample = threadIdx.x; sample < a.batch; sample += BLOCK) sum += a.terms[sample].*term;
        return block_reduce(sum);
    };
    LossTerms means = {};
    if (a.cross_entropies) {
        for (int sample = threadIdx.x; sample < a.batch; sample += BLOCK)
            means.softmax += a.cross_entropies[sample];
        means.softmax = block_reduce(means.softmax) / a.batch;
    }
    if (a.embeddings) {
        means.triplets = total(&SampleTerms::has_triplet);
        const float triplets = max(means.triplets, 1u),
                    penalties = fmaxf(total(&SampleTerms::has_penalty), 1.0f);
        means.center = 0.5f * total(&SampleTerms::centre_distance) / a.batch;
        means.triplet = total(&SampleTerms::triplet) / triplets;
        means.penalty = total(&SampleTerms::penalty) / penalties;
        if (threadIdx.x == 0) *a.hinge_weights = {a.triplet_weight / triplets, a.penalty_weight / penalties};
    }
    if (threadIdx.x != 0) return;
    means.total = a.softmax_weight * means.softmax + a.center_weight * means.center +
                  a.triplet_weight * means.triplet + a.penalty_weight * means.penalty;
    a.feed.losses[a.feed.state->slot] = means;
    a.feed.state->template require_finite<1>({means.total});
}
KERNEL_PER_PRECISION(loss_tally, LossArguments)

// The gradient by one element of this block's features: the sum over every hinge that the sample is part of.
template <class T>
DEVICE float feature_gradient(const LossArguments<T>& a, int column) {
    const uint32_t self = blockIdx.x;
    const HingeWeights weights = *a.hinge_weights;
    const float offset = a.offsets[self * a.width + column], feature = a.features[self * a.width + column];
    const auto away_from = [&](uint32_t other) {
        return 2.0f * (feature - a.features[other * a.width + column]);
    };
    float gradient = a.center_weight / a.batch * offset;
    for (uint32_t anchor = 0; anchor < a.batch; ++anchor) {
        const Mined mined = a.mined[anchor];
        const float pull = mined.triplet_active ? weights.triplet : 0.0f;
        const float tighten = mined.penalty_active ? weights.penalty : 0.0f;
        if (anchor == self && mined.triplet_active) gradient += pull * away_from(mined.positive);
        if (anchor == self && (mined.triplet_active || mined.penalty_active)) {
            gradient -= (pull + tighten) * away_from(mined.negative) + 2.0f * tighten * offset;
        }
        if (mined.positive == self) gradient += pull * away_from(anchor);
        if (mined.negative == self) gradient -= (pull + tighten) * away_from(anchor);
        if (mined.outermost == self) gradient += 4.0f * tighten * offset;
    }
    return gradient;
}

template <class T>
DEVICE void distance_gradient(const LossArguments<T>& a) {
    const int row = blockIdx.x * a.width;
    float along = 0.0f;
    for (int column = threadIdx.x; column < a.width; column += BLOCK) {
        const float gradient = feature_gradient(a, column);
        a.feature_gradient[row + column] = gradient;
        along += gradient * a.features[row + column];
    }
    // Scaling to unit length removes the part of the gradient that points along the features.
    const float length = a.terms[blockIdx.x].length;
    along = !a.raw_features && length > a.smallest_length ? block_reduce(along) : 0.0f;
    for (int column = threadIdx.x; column < a.width; column += BLOCK) {
        const float gradient = a.feature_gradient[row + column] - along * a.features[row + column];
        store<1>(a.embedding_gradient + row + column, {gradient / length});
    }
}
KERNEL_PER_PRECISION(distance_gradient, LossArguments)
