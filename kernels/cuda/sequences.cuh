// What the kernels with a memory are told of each sequence. `blockIdx.z` picks one.
//
// Positions are read from device memory and never passed, so that a captured step can be replayed.
#pragma once
#include "device.cuh"

constexpr int MAX_SEQUENCES = 32;
constexpr int MAX_PAIRS = 256;

struct Sequence {
    // A ring, or a recurrent state.
    float* state;
    float* entries;
    int first_row, rows, state_rows, entry_rows;
};

struct Sequences {
    // One for each row of the batch.
    const int* positions;
    Sequence all[MAX_SEQUENCES];
};

// This block's sequence.
struct Run : Sequence {
    int first_position;

    DEVICE explicit Run(const Sequences& sequences)
        : Sequence(sequences.all[blockIdx.z]), first_position(sequences.positions[first_row]) {}

    // A position's values: a row of the batch, or for an earlier position a row of the ring.
    DEVICE const float* find(int position, const float* batch, int stride, int ring_column,
                             int ring_stride) const {
        if (position >= first_position) return batch + i64(first_row + position - first_position) * stride;
        return state + i64(position % state_rows) * ring_stride + ring_column;
    }
};

// Whether a number is among `count` that rise, and then are -1.
DEVICE bool lists(const float* numbers, int count, int wanted) {
    int low = 0, high = count - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if (u32(int(numbers[middle])) < u32(wanted)) low = middle + 1;
        else high = middle;
    }
    return int(numbers[low]) == wanted;
}

struct alignas(8) Rope {
    int head_dim, pairs, growth_period;
    float growth_weight, magnitude, frequencies[MAX_PAIRS];

    DEVICE void turn(float& x, float& y, int pair, int position) const {
        // The angle is an F32 product, as in transformers.
        float sine, cosine, first = x, second = y;
        sincosf(position * frequencies[pair], &sine, &cosine);
        float length = magnitude;
        if (growth_weight != 0) length *= 1 + growth_weight * logf(position / growth_period + 1);
        sine *= length, cosine *= length;
        x = first * cosine - second * sine;
        y = first * sine + second * cosine;
    }

    // Rotates one of the last `pairs` adjacent pairs of a head.
    DEVICE void rotate(float* head, int pair, int position) const {
        float* both = head + head_dim - 2 * (pairs - pair);
        turn(both[0], both[1], pair, position);
    }
};
