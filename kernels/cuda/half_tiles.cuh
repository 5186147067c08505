// Attention's two products on the tensor cores, from F32 rows in shared memory that are rounded to F16.
//
// A block has 16 * OWN queries. Each warp takes 16 of them, and OWN runs of 8 keys or channels.
#pragma once
#include "key_tiles.cuh"

template <int OWN> struct HalfTile {
    static_assert(WARPS / OWN * OWN * 8 == KEYS && KEYS == CHUNK);

    // The first of the two rows that a lane has sums for. The other is 8 further down.
    static DEVICE int row() { return warp_index() % OWN * 16 + lane_index() / 4; }
    static DEVICE int first_column(int run) { return (warp_index() / OWN * OWN + run) * 8; }

    static DEVICE u32 pair(const float* at) {
        float2 values = read<float2>(at);
        return round_pair<Half::F16>(values.x, values.y);
    }

    // `right(column, depth)` gives the pair of that column from that depth on.
    template <class Right> static DEVICE void add(float (&sums)[OWN][4], const ChunkRow* left, Right right) {
#pragma unroll 1
        for (int depth = 2 * (lane_index() % 4); depth < CHUNK; depth += 16) {
            u32 a[4];
#pragma unroll
            for (int index = 0; index < 4; index++)
                a[index] = pair(&left[row() + index % 2 * 8][depth + index / 2 * 8]);
#pragma unroll
            for (int run = 0; run < OWN; run++) {
                int column = first_column(run) + lane_index() / 4;
                mma<Half::F16>(sums[run], a, right(column, depth), right(column, depth + 8));
            }
        }
    }

    static DEVICE void add_dots(float (&dots)[OWN][4], const ChunkRow* queries, const ChunkRow* keys) {
        add(dots, queries, [&](int key, int channel) { return pair(&keys[key][channel]); });
    }

    static DEVICE void add_values(float (&sums)[OWN][4], const ChunkRow* weights, const ChunkRow* values) {
        add(sums, weights, [&](int channel, int key) {
            return round_pair<Half::F16>(values[key][channel], values[key + 1][channel]);
        });
    }

    // `factors` has one for each query.
    static DEVICE void scale(float (&sums)[OWN][4], const float* factors) {
#pragma unroll
        for (int index = 0; index < 4 * OWN; index++)
            sums[index / 4][index % 4] *= factors[row() + index % 4 / 2 * 8];
    }

    // Hands the sums to the threads that would have them in F32, whose columns are `first + step * j`.
    static DEVICE void regroup(float (&sums)[OWN][4], ChunkRow* scratch, int first, int step) {
#pragma unroll
        for (int index = 0; index < 4 * OWN; index++) {
            int column = first_column(index / 4) + 2 * (lane_index() % 4) + index % 2;
            scratch[row() + index % 4 / 2 * 8][column] = sums[index / 4][index % 4];
        }
        __syncthreads();
#pragma unroll
        for (int index = 0; index < 4 * OWN; index++)
            sums[index / 4][index % 4] = scratch[down() * OWN + index / 4][first + step * (index % 4)];
    }
};
