// Which of a step's batches a pass takes, as `src/tape/share.rs` documents it.
#pragma once

#include "feed.cuh"

struct Share {
    uint32_t batches, passes, first;

    DEVICE uint32_t pass(const StepState* state) const { return passes == 1 ? 0 : state->slot % passes; }
    DEVICE uint32_t batch(const StepState* state) const { return min(first + pass(state), batches - 1); }
};
