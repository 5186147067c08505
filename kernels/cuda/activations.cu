// Rounds activations, and packs them for the tensor cores. The CPU's rounding gives the same bits.
#include "fp4_rounding.cuh"
#include "product.cuh"

DEVICE float largest_magnitude(const float* row, int columns) {
    u32 largest = 0;
    for (int column = 4 * threadIdx.x; column < columns; column += 16 * THREADS) {
        float values[16];
        read_fours(row, columns, values, [&](int four) { return column + 4 * THREADS * four; });
#pragma unroll
        for (float value : values) largest = max(largest, magnitude_bits(value));
    }
    return __uint_as_float(block_reduce(largest, Largest()));
}

KERNEL(row_peaks, REDUCING, const float* x, float* out, int columns) {
    wait_for_inputs();
    float peak = largest_magnitude(x + i64(blockIdx.x) * columns, columns);
    if (threadIdx.x == 0) out[blockIdx.x] = peak;
}

// The input of this block's place in the tiles. What an empty place holds reaches no result.
struct PackedToken {
    const float* row;
    int columns, blocks, index;
    bool empty;
    u8* tile;

    DEVICE PackedToken(const Product& product, int tokens, int token_bytes, u8* packed) {
        int slot = product.slot_at(blockIdx.x);
        row = product.input(max(slot, 0));
        columns = product.weights.columns, empty = slot < 0;
        blocks = (product.weights.columns + BLOCK - 1) / BLOCK;
        index = blockIdx.x % tokens;
        tile = packed + i64(blockIdx.x / tokens) * blocks * tokens * token_bytes;
    }
};

// Chunk `c` of a block holds pair `c` of each of its four groups. For F16, a power of two for each token
// keeps the values in range.
KERNEL(pack_halves, REDUCING, IN_PLACE Product product, int tokens, int brain, u8* packed, float* scales) {
    wait_for_inputs();
    PackedToken token(product, tokens, HALF_BLOCK_BYTES, packed);
    if (token.empty) return;
    float gain = 1;
    if (!brain) {
        int exponent = max(int(__float_as_uint(largest_magnitude(token.row, token.columns)) >> 23), 64);
        gain = __uint_as_float(127 + 14 - (exponent - 127) << 23);
    }
    if (threadIdx.x == 0) scales[blockIdx.x] = 1 / gain;
    for (int index = threadIdx.x; index < 4 * token.blocks; index += THREADS) {
        int block = index / 4, chunk = index % 4 * 2;
        float values[16];
        read_fours(token.row, token.columns, values, [&](int group) {
            return run_column(product.weights.format == MXFP4, 4 * block + group, chunk / 4) + chunk % 4 * 2;
        });
        u32 pairs[2][4];
#pragma unroll
        for (int group = 0; group < 4; group++) {
            const float* four = values + 4 * group;
#pragma unroll
            for (int next = 0; next < 2; next++) {
                float first = four[2 * next] * gain, second = four[2 * next + 1] * gain;
                pairs[next][group] =
                    brain ? round_pair<Half::BF16>(first, second) : round_pair<Half::F16>(first, second);
            }
        }
#pragma unroll
        for (int next = 0; next < 2; next++) {
            u8* to =
                token.tile + i64(block) * tokens * HALF_BLOCK_BYTES + swizzled(token.index, chunk + next);
            write(to, uint4{pairs[next][0], pairs[next][1], pairs[next][2], pairs[next][3]});
        }
    }
}

// For a sum over tokens, each column of `x` becomes a row in BF16, with zeros up to whole blocks. It is
// stored as a row of `weights`. If there is a `packed`, it goes there too, as `pack_halves` would put it in
// tiles of `tile_rows`, and `ones` gets its scale.
KERNEL(turn_to_halves, (Shape{THREADS, sizeof(float[BLOCK][33]), 32, BLOCK}), const float* x, int rows,
       int columns, u8* weights, u8* packed, int tile_rows, float* ones) {
    wait_for_inputs();
    float (&values)[BLOCK][33] = shared<float[BLOCK][33]>();
    int block = blockIdx.y, blocks = gridDim.y, first_column = blockIdx.x * 32;
#pragma unroll
    for (int line = warp_index(); line < BLOCK; line += WARPS) {
        int row = block * BLOCK + line, column = first_column + lane_index();
        values[line][lane_index()] = row < rows && column < columns ? x[i64(row) * columns + column] : 0;
    }
    __syncthreads();
    int own = threadIdx.x / 8, chunk = threadIdx.x % 8, column = first_column + own;
    if (column >= columns) return;
    auto pair = [&](int row) { return round_pair<Half::BF16>(values[row][own], values[row + 1][own]); };
    auto pairs = [&](int first, int step) {
        return uint4{pair(first), pair(first + step), pair(first + 2 * step), pair(first + 3 * step)};
    };
    write(weights + (i64(column) * blocks + block) * HALF_BLOCK_BYTES + 16 * chunk, pairs(8 * chunk, 2));
    if (!packed) return;
    u8* tile = packed + (i64(column / tile_rows) * blocks + block) * tile_rows * HALF_BLOCK_BYTES;
    write(tile + swizzled(column % tile_rows, chunk), pairs(2 * chunk, GROUP));
    if (block == 0 && chunk == 0) ones[column] = 1;
}

// With a scale for each token, each group tries the five E4M3 scales around the one that maps its largest
// value to 6, and keeps the first with the least squared error. With a static scale it takes the nearest.
struct Fp4Rounding {
    float scale, gain;
    int trials;

    // A `static_scale` of zero asks for one for each token.
    DEVICE Fp4Rounding(const float* row, int columns, float static_scale) {
        float largest = largest_magnitude(row, columns);
        scale = static_scale == 0 ? largest / (6 * 448) : largest < infinity() ? static_scale : largest;
        gain = scale > 1e-30f ? 1 / scale : 0;
        trials = static_scale == 0 ? 5 : 1;
    }
    DEVICE Nibbles round(float (&values)[GROUP]) const {
        float largest = 0, least_error = infinity();
#pragma unroll
        for (float& value : values) largest = fmaxf(largest, fabsf(value *= gain));
        int nearest = nearest_e4m3(largest / 6);
        Nibbles best = {};
#pragma unroll 1
        for (int trial = 0; trial < trials; trial++) {
            int code = nearest + (trial % 2 ? -(trial + 1) / 2 : trial / 2);
            if (code < 0 || code > 0x7E) continue;
            float step = e4m3(code), inverse = code ? 1 / step : 0, error = 0;
            Nibbles tried = {{}, u32(code)};
#pragma unroll
            for (int index = 0; index < GROUP; index++) {
                u32 element = nearest_e2m1(values[index] * inverse);
                float gap = values[index] - e2m1(element) * step;
                error += gap * gap;
                tried.words[index % 8 / 4] |= element << (index % 4 * 8 + index / 8 * 4);
            }
            if (error < least_error) least_error = error, best = tried;
        }
        return best;
    }
};

// A token's block is laid out as a GGUF block of weights is.
KERNEL(pack_fp4, REDUCING, IN_PLACE Product product, int tokens, float static_scale, u8* packed,
       float* scales) {
    wait_for_inputs();
    PackedToken token(product, tokens, FP4_BLOCK_BYTES, packed);
    if (token.empty) return;
    Fp4Rounding rounding(token.row, token.columns, static_scale);
    if (threadIdx.x == 0) scales[blockIdx.x] = rounding.scale;
    for (int group = threadIdx.x; group < 4 * token.blocks; group += THREADS) {
        float values[GROUP];
        read_group(token.row, false, group, token.columns, values);
        Nibbles bits = rounding.round(values);
        u8* block = token.tile + (i64(group / 4) * tokens + token.index) * FP4_BLOCK_BYTES;
        Place place = Nvfp4<false>::place(NVFP4_BLOCKS, group % 4);
        block[place.scale] = bits.scale;
        write(block + place.codes, bits.words[0]);
        write(block + place.codes + 4, bits.words[1]);
    }
}

// The values that `pack_fp4` stands for.
KERNEL(round_to_fp4, REDUCING, const float* x, float* out, int columns, float static_scale) {
    wait_for_inputs();
    x += i64(blockIdx.x) * columns, out += i64(blockIdx.x) * columns;
    Fp4Rounding rounding(x, columns, static_scale);
    for (int group = threadIdx.x; GROUP * group < columns; group += THREADS) {
        float values[GROUP];
        read_group(x, false, group, columns, values);
        Nvfp4<false>::floats(rounding.round(values), values);
#pragma unroll
        for (int index = 0; index < GROUP; index++)
            if (GROUP * group + index < columns) out[GROUP * group + index] = values[index] * rounding.scale;
    }
}

// The values that Q8_0 blocks of the row stand for. Columns after the last whole block stay as they are.
KERNEL(round_to_int8, ELEMENTWISE, const float* x, float* out, int columns) {
    wait_for_inputs();
    x += i64(blockIdx.x) * columns, out += i64(blockIdx.x) * columns;
    for_own_columns(columns, [&](int column) {
        float value = x[column];
        if (column < columns / 32 * 32) {
            float largest = __uint_as_float(warp_reduce(magnitude_bits(value), Largest()));
            float code = rintf(value * (largest > 1e-30f ? 127 / largest : 0)), scale = largest / 127;
            // Rounds to F16's precision, subnormals included, without its upper limit.
            float rounder = fmaxf(__uint_as_float(__float_as_uint(scale) & 0x7F800000), 0x1p-14f) * 8192;
            value = code * ((scale + rounder) - rounder);
        }
        out[column] = value;
    });
}
