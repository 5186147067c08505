// Fused causal attention in F32, with an online softmax: windows, sinks and selected entries.
//
// A block takes some heads of some tokens that share their keys, and every `gridDim.y`th tile of those
// keys. When that is not all of them, `merge_attention` joins the shares.
#include "key_tiles.cuh"
#include "sequences.cuh"

struct Attention {
    // `sinks` and `selected` may be null.
    const float *queries, *keys, *values, *sinks, *selected;
    float *out, *shares;
    int heads, kv_heads, head_dim;
    // The length of the ring's and the entries' rows, and where the ring's values start.
    int stride, value_column;
    int window, ratio, top_k;
    // With `selected`, a block has one token.
    int block_heads, block_tokens;
    float scale;
};

// Finite, so that a share with no visible key gives no NaN.
constexpr float NO_PEAK = -3e38f;

template <int CHUNKS, int OWN> struct Memory {
    ChunkRow queries[CHUNKS][16 * OWN], chunk[KEYS], weights[16 * OWN];
    const float *keys[KEYS], *values[KEYS];
    // A key is seen by `span` positions, from `since` on.
    int since[KEYS];
    u32 span[KEYS];
};

template <int OWN>
DEVICE void add_values(float (&sums)[OWN][4], const ChunkRow* weights, const ChunkRow* values) {
#pragma unroll 1
    for (int key = 0; key < KEYS; key += 4) {
        float4 value[4];
#pragma unroll
        for (int index = 0; index < 4; index++)
            value[index] = read<float4>(&values[key + index][4 * across()]);
#pragma unroll
        for (int own = 0; own < OWN; own++) {
            float4 four = read<float4>(&weights[down() * OWN + own][key]);
            float weight[4] = {four.x, four.y, four.z, four.w}, *sum = sums[own];
#pragma unroll
            for (int index = 0; index < 4; index++) {
                sum[0] = fmaf(weight[index], value[index].x, sum[0]),
                sum[1] = fmaf(weight[index], value[index].y, sum[1]);
                sum[2] = fmaf(weight[index], value[index].z, sum[2]),
                sum[3] = fmaf(weight[index], value[index].w, sum[3]);
            }
        }
    }
}

// What turns a weighted sum of values into the result.
DEVICE float final_gain(const Attention& attention, int head, float peak, float mass) {
    return 1 / (mass + (attention.sinks ? expf(attention.sinks[head] - peak) : 0));
}

template <int CHUNKS, int OWN> DEVICE void attend(const Attention& attention, const Sequences& sequences) {
    wait_for_inputs();
    Memory<CHUNKS, OWN>& memory = shared<Memory<CHUNKS, OWN>>();
    Run run(sequences);
    int width = attention.head_dim, chunks = (width + CHUNK - 1) / CHUNK,
        group = attention.heads / attention.kv_heads;
    int head_blocks = (group + attention.block_heads - 1) / attention.block_heads;
    // Later tokens see more keys, so they start first.
    int task = gridDim.x - 1 - blockIdx.x, kv_head = task % attention.kv_heads;
    int first_head = task / attention.kv_heads % head_blocks * attention.block_heads;
    int first_token = task / attention.kv_heads / head_blocks * attention.block_tokens;
    int tokens = min(attention.block_tokens, run.rows - first_token);
    if (tokens <= 0) return;
    // A query's number among all heads of all rows, or -1.
    auto query_at = [&](int query) {
        int token = query / attention.block_heads, head = first_head + query % attention.block_heads;
        i64 row = run.first_row + first_token + token;
        return token < tokens && head < group ? row * attention.heads + kv_head * group + head : -1;
    };
    if (threadIdx.x < 16 * OWN)
        memory.keys[threadIdx.x] =
            query_at(threadIdx.x) < 0 ? nullptr : attention.queries + query_at(threadIdx.x) * width;
    __syncthreads();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk++)
        stage_chunk<16 * OWN>(memory.queries[chunk], chunk, width,
                              [&](int query) { return memory.keys[query]; });
    __syncthreads();

    int position = run.first_position + first_token, oldest = max(position - (attention.window - 1), 0);
    int recent = position + tokens - oldest,
        entries = attention.ratio ? (position + tokens) / attention.ratio : 0;
    entries = min(entries, attention.selected ? attention.top_k : run.entry_rows);
    float sums[CHUNKS][OWN][4] = {}, peaks[OWN], masses[OWN] = {};
#pragma unroll
    for (float& peak : peaks) peak = NO_PEAK;

#pragma unroll 1
    for (int first = blockIdx.y * KEYS; first < recent + entries; first += gridDim.y * KEYS) {
        if (threadIdx.x < KEYS) {
            int index = first + threadIdx.x, since = oldest + index, entry = index - recent;
            const float *key = nullptr, *value = nullptr;
            if (index < recent) {
                int stride = attention.kv_heads * width;
                key = run.find(since, attention.keys, stride, 0, attention.stride) + kv_head * width;
                value = run.find(since, attention.values, stride, attention.value_column, attention.stride) +
                        kv_head * width;
            } else if (entry < entries) {
                if (attention.selected)
                    entry = attention.selected[i64(run.first_row + first_token) * attention.top_k + entry];
                if (entry >= 0 && entry < run.entry_rows)
                    key = value = run.entries + i64(entry) * attention.stride;
                since = (entry + 1) * attention.ratio - 1;
            }
            memory.keys[threadIdx.x] = key, memory.values[threadIdx.x] = value,
            memory.since[threadIdx.x] = since;
            memory.span[threadIdx.x] = !key ? 0 : index < recent ? attention.window : 0x7FFFFFFF;
        }
        __syncthreads();

        float dots[OWN][4] = {};
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; chunk++) {
            stage_chunk<KEYS>(memory.chunk, chunk, width, [&](int key) { return memory.keys[key]; });
            __syncthreads();
            add_dots(dots, memory.queries[chunk], memory.chunk);
            __syncthreads();
        }

#pragma unroll
        for (int own = 0; own < OWN; own++) {
            int query = down() * OWN + own, seen_from = position + query / attention.block_heads;
            float peak = peaks[own], mass = 0;
#pragma unroll
            for (int index = 0; index < 4; index++) {
                int key = across() + 16 * index;
                bool visible = u32(seen_from - memory.since[key]) < memory.span[key];
                peak = fmaxf(peak,
                             dots[own][index] = visible ? dots[own][index] * attention.scale : -infinity());
            }
            peak = warp_reduce<16>(peak, Largest());
#pragma unroll
            for (int index = 0; index < 4; index++)
                mass += memory.weights[query][across() + 16 * index] = expf(dots[own][index] - peak);
            float shrink = expf(peaks[own] - peak);
            peaks[own] = peak, masses[own] = masses[own] * shrink + warp_reduce<16>(mass, Sum());
#pragma unroll
            for (int index = 0; index < 4 * CHUNKS; index++) sums[index / 4][own][index % 4] *= shrink;
        }

#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (chunk >= chunks) break;
            stage_chunk<KEYS>(memory.chunk, chunk, width, [&](int key) { return memory.values[key]; });
            __syncthreads();
            add_values(sums[chunk], memory.weights, memory.chunk);
            __syncthreads();
        }
    }

#pragma unroll
    for (int own = 0; own < OWN; own++) {
        i64 query = query_at(down() * OWN + own);
        if (query < 0) continue;
        bool whole = gridDim.y == 1;
        float* out = whole ? attention.out + query * width
                           : attention.shares + (query * gridDim.y + blockIdx.y) * (width + 2);
        int head = kv_head * group + first_head + (down() * OWN + own) % attention.block_heads;
        float gain = whole ? final_gain(attention, head, peaks[own], masses[own]) : 1;
        if (!whole && across() == 0) out[width] = peaks[own], out[width + 1] = masses[own];
#pragma unroll
        for (int index = 0; index < 4 * CHUNKS; index++) {
            int channel = index / 4 * CHUNK + 4 * across() + index % 4;
            if (channel < width) out[channel] = sums[index / 4][own][index % 4] * gain;
        }
    }
}

#define ATTEND(name, CHUNKS, OWN, RESIDENT)                                               \
    KERNEL(name, (Shape{THREADS, sizeof(Memory<CHUNKS, OWN>), KEYS, 16 * OWN, RESIDENT}), \
           IN_PLACE Attention attention, IN_PLACE Sequences sequences) {                  \
        attend<CHUNKS, OWN>(attention, sequences);                                        \
    }

ATTEND(attend_few_128, 2, 1, 2)
ATTEND(attend_many_128, 2, 4, 2)
ATTEND(attend_few_512, 8, 1, 1)
ATTEND(attend_many_512, 8, 2, 1)

// A block for each head of each row. A share is a weighted sum of values, then its peak and its mass;
// there are at most THREADS of them.
KERNEL(merge_attention, (Shape{THREADS, THREADS * sizeof(float)}), IN_PLACE Attention attention, int count) {
    wait_for_inputs();
    int width = attention.head_dim, own = threadIdx.x;
    const float* shares = attention.shares + i64(blockIdx.x) * count * (width + 2);
    float own_peak = own < count ? shares[own * (width + 2) + width] : NO_PEAK;
    float own_mass = own < count ? shares[own * (width + 2) + width + 1] : 0;
    float peak = block_reduce(own_peak, Largest()), weight = expf(own_peak - peak);
    float gain =
        final_gain(attention, blockIdx.x % attention.heads, peak, block_reduce(weight * own_mass, Sum()));
    float (&weights)[THREADS] = shared<float[THREADS]>();
    weights[own] = weight * gain;
    __syncthreads();
    for (int channel = own; channel < width; channel += THREADS) {
        float sum = 0;
#pragma unroll 8
        for (int share = 0; share < count; share++)
            sum = fmaf(weights[share], shares[share * (width + 2) + channel], sum);
        attention.out[i64(blockIdx.x) * width + channel] = sum;
    }
}
