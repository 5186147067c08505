// Matrix products in true F32, for the reference. No tensor core is used.
#include "product.cuh"

constexpr int ROWS = 128;
constexpr int DEPTH = 2 * GROUP;

template <int TOKENS> struct Tiles {
    float weights[DEPTH][ROWS];
    float inputs[DEPTH][TOKENS];
    int slots[TOKENS];
};

// The threads form a square. Each has two runs of four rows, for TOKENS / 16 tokens.
template <int TOKENS> DEVICE void gemm_f32(const Product& product, int summing) {
    constexpr int OWN = TOKENS / 16;
    wait_for_inputs();
    const Weights& weights = product.weights;
    int tile = blockIdx.x, first_row = blockIdx.y * ROWS, matrix = product.matrix_of_tile(tile);
    if (matrix < 0 || (summing == ADD_UPPER && first_row + ROWS <= tile * TOKENS)) return;
    Tiles<TOKENS>& tiles = shared<Tiles<TOKENS>>();

    // Each thread also stages one group of one row, and one of one token.
    int staged = threadIdx.x % ROWS, part = threadIdx.x / ROWS;
    const u8* row = weights.row(matrix, min(first_row + staged, weights.rows - 1));
    int slot = staged < TOKENS ? product.slot_at(tile * TOKENS + staged) : -1;
    const float* input = product.input(max(slot, 0));
    if (staged < TOKENS && part == 0) tiles.slots[staged] = slot;

    int across = threadIdx.x % 16 * 4, down = threadIdx.x / 16 * OWN;
    float sums[OWN][8] = {};
#pragma unroll 1
    for (int first = 0; first < weights.columns; first += DEPTH) {
        float values[GROUP];
        decode_group(weights, row, first / GROUP + part, values);
#pragma unroll
        for (int index = 0; index < GROUP; index++)
            tiles.weights[run_column(weights.format == MXFP4, part, index / 8) + index % 8][staged] =
                values[index];
        if (staged < TOKENS) {
            read_group(input, false, first / GROUP + part, weights.columns, values);
#pragma unroll
            for (int index = 0; index < GROUP; index++)
                tiles.inputs[GROUP * part + index][staged] = values[index];
        }
        __syncthreads();
#pragma unroll 4
        for (int depth = 0; depth < DEPTH; depth++) {
            float4 low = read<float4>(&tiles.weights[depth][across]);
            float4 high = read<float4>(&tiles.weights[depth][ROWS / 2 + across]);
            float eight[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            struct alignas(OWN == 2 ? 8 : 16) Inputs {
                float values[OWN];
            } inputs = read<Inputs>(&tiles.inputs[depth][down]);
#pragma unroll
            for (int token = 0; token < OWN; token++) {
#pragma unroll
                for (int index = 0; index < 8; index++)
                    sums[token][index] = fmaf(eight[index], inputs.values[token], sums[token][index]);
            }
        }
        __syncthreads();
    }

    float scale = weights.scales ? weights.scales[matrix] : 1;
#pragma unroll
    for (int token = 0; token < OWN; token++) {
        slot = tiles.slots[down + token];
        if (slot < 0) continue;
        float* out = product.out + i64(slot) * weights.rows;
#pragma unroll
        for (int run = 0; run < 2; run++) {
            int column = first_row + run * ROWS / 2 + across;
            float four[4] = {};
            if (summing != REPLACE) read_fours(out, weights.rows, four, [&](int) { return column; });
#pragma unroll
            for (int index = 0; index < 4; index++) four[index] += sums[token][4 * run + index] * scale;
            write_four(out, column, weights.rows, {four[0], four[1], four[2], four[3]});
        }
    }
}

template <int TOKENS> constexpr Shape tiles_shape() {
    return {THREADS, sizeof(Tiles<TOKENS>), ROWS, TOKENS, 2};
}

KERNEL(gemm_f32_wide, tiles_shape<128>(), IN_PLACE Product product, int summing) {
    gemm_f32<128>(product, summing);
}
KERNEL(gemm_f32_narrow, tiles_shape<32>(), IN_PLACE Product product, int summing) {
    gemm_f32<32>(product, summing);
}
