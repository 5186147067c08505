// Dot products of queries with a tile of keys, in F32, for attention and the indexer.
//
// The threads form a square. Thread (down, across) has OWN queries from `down * OWN` on, and the keys
// `across + 16 j`. Rows go through shared memory a chunk of channels at a time.
#pragma once
#include "device.cuh"

constexpr int KEYS = 64;
constexpr int CHUNK = 64;
// The padding spreads rows over the banks.
typedef float ChunkRow[CHUNK + 4];

DEVICE int across() { return threadIdx.x % 16; }
DEVICE int down() { return threadIdx.x / 16; }

// Copies one chunk of ROWS rows. Null rows and channels past `width` give zeros.
template <int ROWS, class RowAt> DEVICE void stage_chunk(ChunkRow* to, int chunk, int width, RowAt row_at) {
    constexpr int TOGETHER = THREADS / CHUNK;
    int column = threadIdx.x % CHUNK, channel = chunk * CHUNK + column;
    float values[ROWS / TOGETHER];
#pragma unroll
    for (int index = 0; index < ROWS / TOGETHER; index++) {
        const float* row = row_at(index * TOGETHER + threadIdx.x / CHUNK);
        values[index] = row && channel < width ? row[channel] : 0;
    }
#pragma unroll
    for (int index = 0; index < ROWS / TOGETHER; index++)
        to[index * TOGETHER + threadIdx.x / CHUNK][column] = values[index];
}

template <int OWN>
DEVICE void add_dots(float (&dots)[OWN][4], const ChunkRow* queries, const ChunkRow* keys) {
#pragma unroll 1
    for (int column = 0; column < CHUNK; column += 4) {
        float4 key[4];
#pragma unroll
        for (int index = 0; index < 4; index++)
            key[index] = read<float4>(&keys[across() + 16 * index][column]);
#pragma unroll
        for (int own = 0; own < OWN; own++) {
            float4 query = read<float4>(&queries[down() * OWN + own][column]);
#pragma unroll
            for (int index = 0; index < 4; index++) {
                float& dot = dots[own][index];
                dot = fmaf(query.x, key[index].x, dot), dot = fmaf(query.y, key[index].y, dot);
                dot = fmaf(query.z, key[index].z, dot), dot = fmaf(query.w, key[index].w, dot);
            }
        }
    }
}
