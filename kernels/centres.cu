// Moves the centres of the classes that have rows. The kernels run in the order in which they stand here.
#include "centres.cuh"

// Chains the rows of one class, in order.
struct Link {
    uint32_t next, is_first;
};

struct CentreArguments {
    float* centres;
    uint8_t* moved;
    Link* links;
    float* words;
    int width, count;
    float rate;

    DEVICE CentreRows rows() const { return {words, width}; }
};

// One thread takes one row.
DEVICE void link(const CentreArguments& a) {
    __shared__ uint32_t labels[BLOCK];
    const auto label_of = [&](uint32_t row) {
        return row < a.count ? a.rows().header(row).label : RowHeader::NONE;
    };
    const uint32_t self = grid_thread_index(), label = label_of(self);
    Link link = {RowHeader::NONE, label != RowHeader::NONE};
    for (uint32_t start = 0; start < a.count; start += BLOCK) {
        __syncthreads();
        labels[threadIdx.x] = label_of(start + threadIdx.x);
        __syncthreads();
        const uint32_t end = min(start + BLOCK, uint32_t(a.count));
        for (uint32_t other = start; other < end; ++other) {
            const bool same = labels[other - start] == label;
            if (same && other < self) link.is_first = false;
            if (same && other > self) link.next = min(link.next, other);
        }
    }
    if (self < a.count) a.links[self] = link;
}
KERNEL(link_rows, BLOCK, 2, CentreArguments, link)

// The block of a class's first row moves its centre.
DEVICE void move(const CentreArguments& a) {
    if (!a.links[blockIdx.x].is_first) return;
    const uint32_t label = a.rows().header(blockIdx.x).label;
    float* centre = a.centres + label * a.width;
    for (int column = 4 * threadIdx.x; column < a.width; column += 4 * BLOCK) {
        Floats<4> old = load<4>(centre + column), sum = {};
        float members = 0.0f;
        for (uint32_t row = blockIdx.x; row != RowHeader::NONE; row = a.links[row].next, ++members) {
            const Floats<4> embedding = load<4>(a.rows().embedding(row) + column);
            const float length = a.rows().header(row).length;
            UNROLL
            for (int i = 0; i < 4; ++i) sum[i] += embedding[i] / length - old[i];
        }
        UNROLL
        for (int i = 0; i < 4; ++i) old[i] += a.rate * sum[i] / (members + 1.0f);
        store<4>(centre + column, old);
    }
    if (threadIdx.x == 0) a.moved[label] = 1;
}
KERNEL(move_centres, BLOCK, 2, CentreArguments, move)
