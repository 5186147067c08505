// Spreads heads and packs keys and values into records, to the bits that the CPU gives.
//
// A block has one head of one token, and a thread for each value of the record's width.
#include "fp4_rounding.cuh"
#include "record.cuh"
#include "sequences.cuh"

constexpr int MAX_WIDTH = 512;
constexpr Shape HEAD = {MAX_WIDTH, MAX_WIDTH * sizeof(float)};

// Returns this thread's value after the Hadamard transform, and leaves all of them in shared memory.
DEVICE float spread_head(const PackedKvLayout& record, const float* head, int head_dim) {
    float* values = &shared<float>();
    int own = threadIdx.x;
    float value = own < head_dim ? head[own] : 0;
#pragma unroll 1
    for (int distance = 1; distance < record.spread; distance *= 2) {
        float other;
        if (distance < 32) {
            other = __shfl_xor_sync(~0u, value, distance);
        } else {
            values[own] = value;
            __syncthreads();
            other = values[own ^ distance];
            __syncthreads();
        }
        value = own & distance ? other - value : value + other;
    }
    values[own] = value *= record.spread_gain;
    __syncthreads();
    return value;
}

// The least BF16 that is not below a magnitude over `top`. NaN stays NaN.
struct Scale {
    u16 bits;
    float inverse;

    DEVICE Scale(u32 largest, float top) {
        bits = min((magnitude_bits(__uint_as_float(largest) / top) + 0xFFFF) >> 16, 0x7FC0u);
        float scale = widen<Half::BF16>(bits);
        inverse = scale > 1e-30f ? 1 / scale : 0;
    }
};

DEVICE void pack_nvfp4(u8* codes, u8* scales, float value, int width) {
    int own = threadIdx.x;
    u32 largest = 0;
    for (int at = lane_index(); at < width; at += 32)
        largest = max(largest, magnitude_bits((&shared<float>())[at]));
    Scale whole(warp_reduce(largest, Largest()), 6 * 192);
    value *= whole.inverse;
    int nearest = nearest_e4m3(warp_reduce<GROUP>(fmaxf(fabsf(value), 0), Largest()) / 6), best = 0;
    u32 element = 0;
    float least_error = infinity();
#pragma unroll
    for (int offset = -1; offset <= 6; offset++) {
        int code = min(max(nearest + offset, 0), 0x7E);
        float step = e4m3(code);
        u32 tried = nearest_e2m1(value * (code ? 1 / step : 0));
        float gap = value - e2m1(tried) * step, error = warp_reduce<GROUP>(gap * gap, Sum());
        if (error < least_error) least_error = error, best = code, element = tried;
    }
    u32 high = __shfl_xor_sync(~0u, element, GROUP / 2);
    if (own % GROUP < GROUP / 2) codes[own / GROUP * GROUP / 2 + own % GROUP] = element | high << 4;
    if (own % GROUP == 0) scales[2 + own / GROUP] = best;
    if (own == 0) write(scales, whole.bits);
}

DEVICE void pack(u8* record, Entry entry, float value, int width) {
    int own = threadIdx.x;
    if (entry.codec == CODEC_NVFP4)
        return pack_nvfp4(record + entry.codes, record + entry.scales, value, width);
    if (entry.codec == CODEC_F16) {
        // Comparisons, unlike `fminf`, let NaN through.
        value = value > 65504 ? 65504 : value < -65504 ? -65504 : value;
        return write(record + entry.codes + 2 * own, u16(round_pair<Half::F16>(value, 0)));
    }
    Scale scale(warp_reduce(magnitude_bits(value), Largest()), 127);
    record[entry.codes + own] = __float2int_rn(value * scale.inverse);
    if (own % INT8_GROUP == 0) write(record + entry.scales + own / INT8_GROUP * 2, scale.bits);
}

// In place. `blockIdx.x` counts the heads of all rows.
KERNEL(spread, HEAD, float* x, int head_dim, IN_PLACE PackedKvLayout record) {
    wait_for_inputs();
    x += i64(blockIdx.x) * head_dim;
    float value = spread_head(record, x, head_dim);
    if (threadIdx.x < head_dim) x[threadIdx.x] = value;
}

struct Packing {
    // Queries, keys and values, and where they go once they are spread.
    const float* inputs[3];
    float* spread[3];
    // A record for each head of each row.
    u32* records;
    int heads, kv_heads, head_dim, sink;
};

// `blockIdx.y` goes through the heads of the queries, the keys and the values. A sequence's entries are its
// sink, in the rows that a ring has.
KERNEL(spread_and_pack, HEAD, IN_PLACE Packing packing, IN_PLACE PackedKvLayout record,
       IN_PLACE Sequences sequences) {
    wait_for_inputs();
    Run run(sequences);
    if (blockIdx.x >= run.rows) return;
    int head = blockIdx.y, part = 0, heads = packing.heads, size = packing.head_dim, own = threadIdx.x;
    if (head >= heads) head -= heads, heads = packing.kv_heads, part = 1 + head / heads, head %= heads;
    i64 index = i64(run.first_row + blockIdx.x) * heads + head;
    float value = spread_head(record, packing.inputs[part] + index * size, size);
    if (own < size) packing.spread[part][index * size + own] = value;
    if (part == 0) return;
    int position = run.first_position + blockIdx.x;
    if (position < packing.sink && own < size)
        run.entries[((i64(position) * 2 + part - 1) * heads + head) * size + own] = value;
    pack(reinterpret_cast<u8*>(packing.records + index * record.words), part == 1 ? record.key : record.value,
         value, record.width);
}
