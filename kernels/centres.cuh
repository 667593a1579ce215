// The rows that the loss leaves for the move of the centres, as `src/tape/centres.rs` documents them.
#pragma once

#include "floats.cuh"

// The embedding follows.
struct alignas(16) RowHeader {
    static constexpr uint32_t NONE = 0xffffffff;
    uint32_t label;
    float length, unused[2];
};

struct CentreRows {
    float* words;
    int width;

    DEVICE RowHeader& header(int row) const {
        return *reinterpret_cast<RowHeader*>(words + row * (width + int(sizeof(RowHeader) / sizeof(float))));
    }
    DEVICE float* embedding(int row) const { return reinterpret_cast<float*>(&header(row) + 1); }
};
