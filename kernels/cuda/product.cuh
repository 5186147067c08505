// What the matrix kernels are asked for. One description serves dense, grouped and routed products.
#pragma once
#include "weights.cuh"

// Row `s` of `out`, a *slot*, is row `s / slots_per_input` of `x` times one of the matrices.
struct Product {
    Weights weights;
    const float* x;
    float* out;
    // Each slot's matrix. Without it, slots take the matrices in turn.
    const float* experts;
    // For tiled kernels with several matrices, from `sort_slots`: the slot at each place of each tile,
    // or -1, and each tile's matrix, or -1.
    const int* tile_slots;
    const int* tile_matrices;
    int slots, slots_per_input;

    DEVICE int matrix_of_slot(int slot) const {
        return experts ? min(max(int(experts[slot]), 0), weights.matrices - 1) : slot % weights.matrices;
    }
    DEVICE int matrix_of_tile(int tile) const { return tile_matrices ? tile_matrices[tile] : 0; }
    DEVICE int slot_at(int place) const {
        return tile_slots ? tile_slots[place] : place < slots ? place : -1;
    }
    DEVICE const float* input(int slot) const { return x + i64(slot / slots_per_input) * weights.columns; }
};

// What becomes of `out`. The same numbers as `Summing` in the host code.
enum Summing { REPLACE, ADD, ADD_UPPER };

// Runs of four values, with zeros past the row's end. `column_of` gives each run's first column, a multiple
// of four. No load sits behind a branch of its own, so all are in flight together.
template <int COUNT, class ColumnOf>
DEVICE void read_fours(const float* row, int columns, float (&out)[COUNT], ColumnOf column_of) {
    if (columns % 4 == 0) {
#pragma unroll
        for (int at = 0; at < COUNT; at += 4) {
            float4 four = read<float4>(row + min(column_of(at / 4), columns - 4));
            out[at] = four.x, out[at + 1] = four.y, out[at + 2] = four.z, out[at + 3] = four.w;
        }
    } else {
#pragma unroll
        for (int at = 0; at < COUNT; at++) out[at] = row[min(column_of(at / 4) + at % 4, columns - 1)];
    }
    if (column_of(COUNT / 4 - 1) + 4 <= columns) return;
#pragma unroll
    for (int at = 0; at < COUNT; at++) out[at] = column_of(at / 4) + at % 4 < columns ? out[at] : 0;
}

DEVICE void write_four(float* row, int column, int columns, float4 four) {
    if (column >= columns) return;
    if (columns % 4 == 0) return write(row + column, four);
    row[column] = four.x;
    if (column + 1 < columns) row[column + 1] = four.y;
    if (column + 2 < columns) row[column + 2] = four.z;
    if (column + 3 < columns) row[column + 3] = four.w;
}

// The inputs that meet one group of weights.
DEVICE void read_group(const float* row, bool interleaved, int group, int columns, float (&out)[GROUP]) {
    read_fours(row, columns, out,
               [&](int four) { return run_column(interleaved, group, four / 2) + four % 2 * 4; });
}

// The low, middle and high bytes of four 24-bit integers.
DEVICE void split_planes(const u32 (&whole)[4], u32& low, u32& middle, u32& high) {
    u32 first = pick_bytes(whole[0], whole[1], 0x5140), second = pick_bytes(whole[2], whole[3], 0x5140);
    low = pick_bytes(first, second, 0x5410);
    middle = pick_bytes(first, second, 0x7632);
    high = pick_bytes(pick_bytes(whole[0], whole[1], 0x62), pick_bytes(whole[2], whole[3], 0x62), 0x5410);
}

// Activations packed for the tensor cores lie tile after tile, and in a tile block after block. These are
// the bytes that one token takes in one block.
constexpr int HALF_BLOCK_BYTES = 2 * BLOCK;
constexpr int FP4_BLOCK_BYTES = BLOCK / 2 + BLOCK / GROUP;

// Where 16-bit activations keep a token's `chunk`th 16 bytes in a block. The swizzle spreads the banks.
DEVICE int swizzled(int token, int chunk) { return token * HALF_BLOCK_BYTES + (chunk ^ token % 8) * 16; }
