// Matrix times vector for the integer, K and IQ types. Their blocks are not aligned for staging, so a warp
// reads its rows through the cache, a group to a lane.
#include "product.cuh"

constexpr int WARP_ROWS = 4;

// A group's inputs as 24-bit integers, in three planes of bytes, and their sum.
struct PlanarInputs {
    u32 planes[3][4];
    float unit, sum = 0;

    DEVICE explicit PlanarInputs(const float (&values)[GROUP]) {
        constexpr float LARGEST = 8388000;
        u32 largest = magnitude_bits(1e-30f);
#pragma unroll
        for (float value : values) largest = max(largest, magnitude_bits(value)), sum += value;
        float gain = LARGEST / __uint_as_float(largest);
        unit = __uint_as_float(largest) * (1 / LARGEST);
#pragma unroll
        for (int word = 0; word < 4; word++) {
            u32 whole[4];
#pragma unroll
            for (int at = 0; at < 4; at++) whole[at] = __float2int_rn(values[4 * word + at] * gain);
            split_planes(whole, planes[0][word], planes[1][word], planes[2][word]);
        }
    }
    DEVICE float product(const Codes& codes) const {
        u32 low = 0, middle = 0, high = 0;
#pragma unroll
        for (int word = 0; word < 4; word++) {
            low = dot_bytes<false>(codes.words[word], planes[0][word], low);
            middle = dot_bytes<false>(codes.words[word], planes[1][word], middle);
            high = dot_bytes<true>(codes.words[word], planes[2][word], high);
        }
        float dot = fmaf(float(int(high * 256 + middle)), 256, float(low));
        return fmaf(dot * unit, codes.step, codes.offset * sum);
    }
};

template <int FORMAT, int BYTES, int GROUPS> DEVICE void matvec(const Product& product) {
    wait_for_inputs();
    const Weights& weights = product.weights;
    int slot = blockIdx.x % product.slots, matrix = product.matrix_of_slot(slot);
    int first_row = (blockIdx.x / product.slots * WARPS + warp_index()) * WARP_ROWS;
    float sums[WARP_ROWS] = {};
#pragma unroll 1
    for (int group = lane_index(); GROUP * group < weights.columns; group += 32) {
        float values[GROUP];
        read_group(product.input(slot), false, group, weights.columns, values);
        PlanarInputs inputs(values);
#pragma unroll
        for (int row = 0; row < WARP_ROWS; row++) {
            const u8* bytes =
                weights.row(matrix, min(first_row + row, weights.rows - 1)) + group / GROUPS * BYTES;
            sums[row] += inputs.product(unpack<FORMAT>({bytes, weights.codebook}, u32(group) % GROUPS));
        }
    }
#pragma unroll
    for (int row = 0; row < WARP_ROWS; row++) {
        float sum = warp_reduce(sums[row], Sum()) * weights.scales[matrix];
        if (lane_index() == 0 && first_row + row < weights.rows)
            product.out[i64(slot) * weights.rows + first_row + row] = sum;
    }
}

#define MATVEC(name, number, bytes, groups)                                                   \
    KERNEL(matvec_##name, (Shape{THREADS, 0, WARPS * WARP_ROWS}), IN_PLACE Product product) { \
        matvec<name, bytes, groups>(product);                                                 \
    }

PACKED_TYPES(MATVEC)
