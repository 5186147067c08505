// What the solver's kernels share. Matrices are stored row after row, and `blockIdx.z` picks one of many.
#pragma once
#include "device.cuh"

constexpr int SPAN = 128, MAX_GROUP = 32;

// The same part of each of several matrices.
struct Each {
    float* const* matrices;
    i64 offset;
    int pitch;

    DEVICE float* row(int index) const { return matrices[blockIdx.z] + offset + i64(index) * pitch; }
};

// What the errors within one group cost. `carry[i][j]`, for `j < i`, is how far weight `j` should move for
// each unit of error in weight `i`.
struct Feedback {
    float cost[MAX_GROUP], carry[MAX_GROUP][MAX_GROUP];
};
