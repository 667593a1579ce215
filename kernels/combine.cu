// What joins the passes of a step: see `Combine` in `src/tape/share.rs`. One thread takes 4 elements.
#include "share.cuh"

struct CombineArguments {
    StepState* state;
    Share share;
    // The pass's own values, and what outlasts it.
    float *own, *lasting;
    int elements;
    float weight;
};

DEVICE void rewind_run(const CombineArguments& a) {
    const unsigned offset = 4 * grid_thread_index();
    if (offset >= a.elements) return;
    const bool keeps = a.share.pass(a.state) == 0;
    store((keeps ? a.lasting : a.own) + offset, load<4>((keeps ? a.own : a.lasting) + offset));
}
KERNEL(rewind_pass, BLOCK, 4, CombineArguments, rewind_run)

DEVICE void add_run(const CombineArguments& a) {
    const unsigned offset = 4 * grid_thread_index(), pass = a.share.pass(a.state);
    if (offset >= a.elements) return;
    Floats<4> sum = load<4>(a.lasting + offset, pass > 0);
    const Floats<4> own = load<4>(a.own + offset, a.share.first + pass < a.share.batches);
    // Rounded before the sum, as it is where another rank adds it.
    UNROLL
    for (int i = 0; i < 4; ++i) sum[i] += __fmul_rn(own[i], a.weight);
    store((pass + 1 == a.share.passes ? a.own : a.lasting) + offset, sum);
}
KERNEL(add_pass, BLOCK, 4, CombineArguments, add_run)

DEVICE void file_run(const CombineArguments& a) {
    const unsigned offset = 4 * grid_thread_index(), place = a.share.first + a.share.pass(a.state);
    if (offset < a.elements) store(a.lasting + place * a.elements + offset, load<4>(a.own + offset));
}
KERNEL(file_pass, BLOCK, 4, CombineArguments, file_run)

DEVICE void next_slot(const CombineArguments& a) {
    if (threadIdx.x == 0 && a.share.pass(a.state) + 1 < a.share.passes) ++a.state->slot;
}
KERNEL(next_pass, BLOCK, 4, CombineArguments, next_slot)
