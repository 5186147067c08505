// The pipeline of the tensor-core products. Weights reach shared memory as stored and are decoded in
// registers.
//
// A block multiplies one tile of tokens by some rows for each warp, one block of 64 columns at a step. The
// weights are the instructions' A operand, so no two threads decode the same weight.
#pragma once
#include "product.cuh"

// A warp has BANDS runs of 16 rows. A warpgroup's product is still reading its stage when the next step
// begins, which makes two stages busy.
#ifdef HOPPER
constexpr int BLOCK_WARPS = 8, BANDS = 1, WIDE = 256, BUSY_STAGES = 2, MAX_STAGES = 5,
              SHARED_LIMIT = 224 << 10;
#else
constexpr int BLOCK_WARPS = 4, BANDS = 2, WIDE = 128, BUSY_STAGES = 1, MAX_STAGES = 3,
              SHARED_LIMIT = 98 << 10;
#endif
constexpr int NARROW = 32;
constexpr int WARP_ROWS = 16 * BANDS;
constexpr int BLOCK_THREADS = 32 * BLOCK_WARPS;

// A block of each of a warp's rows, as the aligned chunks that cover it.
template <class Type> struct StagedRows {
    // An odd number of chunks spreads the rows over the banks.
    static constexpr int PITCH = (Type::CHUNKS | 1) * 16, BYTES = WARP_ROWS * PITCH;

    static DEVICE u32 window(Place first) {
        return (Type::SCALES_APART ? first.codes - 16 : first.scale) & ~15;
    }

    // Where a chunk lies in the stored row.
    static DEVICE int source(int format, int block, int chunk) {
        Place first = Type::place(format, 4 * block);
        return Type::SCALES_APART && chunk == 0 ? first.scale & ~15 : window(first) + 16 * chunk;
    }
    // A block of 64 may end well before the chunks that the largest packed type needs.
    static DEVICE int end(const Weights& weights, int block) {
        if constexpr (Type::IS_PACKED) {
            bool is_short = Type::place(weights.format, 2).scale > 0;
            return min(int(Type::place(weights.format, 4 * block + (is_short ? 4 : 16)).scale),
                       int(weights.pitch));
        }
        return weights.pitch;
    }
    // Where one of the block's groups lies in the staged row.
    static DEVICE Place place(int format, int block, int group) {
        u32 start = window(Type::place(format, 4 * block));
        Place stored = Type::place(format, 4 * block + group);
        return {Type::SCALES_APART ? stored.scale & 15 : stored.scale - start, stored.codes - start};
    }
};

// An `Engine` multiplies one staged block. It has the `Type` of its weights, the TOKENS of a tile, their
// TOKEN_BYTES, and the UNIT of its sums.
template <class Engine> struct Pipeline {
    typedef StagedRows<typename Engine::Type> Rows;
    static constexpr int TOKENS = Engine::TOKENS, TILE_BYTES = TOKENS * Engine::TOKEN_BYTES;
    static constexpr int FITTING = SHARED_LIMIT / (TILE_BYTES + BLOCK_WARPS * Rows::BYTES);
    static constexpr int STAGES = FITTING < MAX_STAGES ? FITTING : MAX_STAGES, AHEAD = STAGES - BUSY_STAGES;

    struct Memory {
        u8 tokens[STAGES][TILE_BYTES];
        u8 rows[STAGES][BLOCK_WARPS][Rows::BYTES];
        u64 signals[STAGES];
        int slots[TOKENS];
        float factors[TOKENS];
    };
    static constexpr Shape SHAPE = {BLOCK_THREADS, sizeof(Memory), BLOCK_WARPS * WARP_ROWS, TOKENS,
                                    TOKENS == 256 ? 1 : 2};

    static DEVICE void fetch_tokens(Memory& memory, int stage, const u8* from) {
#ifdef HOPPER
        if (threadIdx.x == 0) copy_in_bulk(memory.tokens[stage], from, TILE_BYTES, memory.signals[stage]);
#else
#pragma unroll
        for (int first = 0; first < TILE_BYTES; first += 16 * BLOCK_THREADS) {
            int offset = first + 16 * threadIdx.x;
            if (first + 16 * BLOCK_THREADS <= TILE_BYTES || offset < TILE_BYTES)
                copy_async(memory.tokens[stage] + 16 * threadIdx.x + first, from + 16 * threadIdx.x + first,
                           true);
        }
#endif
    }

    static DEVICE void fetch_rows(u8* to, const Weights& weights, const u8* rows, int last_row, int block) {
        constexpr int CHUNKS = Engine::Type::CHUNKS;
        int end = Rows::end(weights, block);
#pragma unroll
        for (int first = 0; first < WARP_ROWS * CHUNKS; first += 32) {
            u32 staged = (first + lane_index()) / CHUNKS, chunk = (first + lane_index()) % CHUNKS;
            // This order gives each thread the sums of adjacent rows.
            int row = min(int(staged % 8 * 2 * BANDS + staged / 8), last_row), pitch = weights.pitch;
            int offset = Rows::source(weights.format, block, chunk);
            if (first + 32 <= WARP_ROWS * CHUNKS || staged < WARP_ROWS)
                copy_async(to + staged * Rows::PITCH + 16 * chunk, rows + u32(row * pitch + offset),
                           offset < end);
        }
    }

    static DEVICE void store(const float (&sums)[BANDS][TOKENS / 2], const Memory& memory, float* out,
                             int first_row, int rows, bool adds) {
        constexpr int OWN = 2 * BANDS;
        struct alignas(4 * OWN) Adjacent {
            float values[OWN];
        };
        int row = first_row + lane_index() / 4 * OWN;
        bool whole = row < rows && rows % OWN == 0;
#pragma unroll
        for (int index = 0; index < TOKENS / 4; index++) {
            int token = index / 2 * 8 + lane_index() % 4 * 2 + index % 2, slot = memory.slots[token];
            float* to = out + i64(slot) * rows + row;
            Adjacent own, before = {};
            if (adds & slot >= 0 & whole) before = read<Adjacent>(to);
#pragma unroll
            for (int at = 0; at < OWN; at++) {
                own.values[at] = sums[at / 2][index / 2 * 4 + at % 2 * 2 + index % 2] * memory.factors[token];
                if (adds) own.values[at] += before.values[at];
                if (slot >= 0 & !whole & row + at < rows)
                    to[at] = adds ? to[at] + own.values[at] : own.values[at];
            }
            if (slot >= 0 & whole) write(to, own);
        }
    }

    // The grid is tiles, by blocks of rows, by shares of the columns. No share is empty, and each has an
    // `out` of its own.
    static DEVICE void run(const Product& product, const u8* packed, const float* token_scales,
                           bool adds = false) {
        wait_for_inputs();
        const Weights& weights = product.weights;
        int tile = blockIdx.x, matrix = product.matrix_of_tile(tile);
        if (matrix < 0) return;
        Memory& memory = shared<Memory>();
        int first_row = (blockIdx.y * BLOCK_WARPS + warp_index()) * WARP_ROWS,
            last_row = max(weights.rows - 1 - first_row, 0);
        int blocks = (weights.columns + BLOCK - 1) / BLOCK;
        int begin = blocks * blockIdx.z / gridDim.z, end = blocks * (blockIdx.z + 1) / gridDim.z;
        const u8* rows = weights.row(matrix, min(first_row, weights.rows - 1));
        packed += i64(tile) * blocks * TILE_BYTES;

        auto fetch = [&](int block, int stage) {
            if (block < end) {
                fetch_tokens(memory, stage, packed + i64(block) * TILE_BYTES);
                fetch_rows(memory.rows[stage][warp_index()], weights, rows, last_row, block);
            }
            commit_copies();
        };
#ifdef HOPPER
        for (int stage = 0; threadIdx.x == 0 && stage < STAGES; stage++)
            prepare_signal(memory.signals[stage]);
#endif
#pragma unroll 1
        for (int stage = 0; stage < AHEAD; stage++) fetch(begin + stage, stage);
        if (threadIdx.x < TOKENS) {
            int place = tile * TOKENS + threadIdx.x;
            memory.slots[threadIdx.x] = product.slot_at(place);
            memory.factors[threadIdx.x] = token_scales[place] * (weights.scales[matrix] * Engine::UNIT);
        }

        float sums[BANDS][TOKENS / 2] = {};
        int block = begin, stage = 0;
        // Returns whether there are more steps.
        auto step = [&] {
            wait_for_copies<AHEAD - 1>();
            __syncthreads();
            fetch(block + AHEAD, stage + AHEAD - (stage + AHEAD < STAGES ? 0 : STAGES));
#ifdef HOPPER
            wait_for_signal(memory.signals[stage], u32(block - begin) / STAGES % 2);
#endif
            Engine::step(sums, memory.rows[stage][warp_index()], memory.tokens[stage], weights, block);
            stage = stage + 1 == STAGES ? 0 : stage + 1;
            return ++block < end;
        };
#ifdef HOPPER
#pragma unroll
        for (int index = 0; index < TOKENS / 2; index++) pin(sums[0][index]);
        // Two steps to a turn, so that one decodes into other registers than the last is still reading.
#pragma unroll 1
        while (step() && step()) {}
        wait_for_warpgroup_products<0>();
#pragma unroll
        for (int index = 0; index < TOKENS / 2; index++) pin(sums[0][index]);
#else
#pragma unroll 1
        while (step()) {}
#endif
        store(sums, memory, product.out + i64(blockIdx.z) * product.slots * weights.rows, first_row,
              weights.rows, adds);
    }
};

#define GEMM(name, ...)                                                                      \
    KERNEL(name, (Pipeline<__VA_ARGS__>::SHAPE), IN_PLACE Product product, const u8* packed, \
           const float* scales) {                                                            \
        Pipeline<__VA_ARGS__>::run(product, packed, scales);                                 \
    }
