// Fused causal attention with an online softmax: windows, sinks, selected entries and packed caches. Its
// products are in F32, or with HALF on the tensor cores.
//
// A block takes some heads of some tokens that share their keys, and every `gridDim.y`th tile of those
// keys. When that is not all of them, `merge_attention` joins the shares.
#pragma once
#include "half_tiles.cuh"
#include "record.cuh"
#include "sequences.cuh"

struct Attention {
    // `sinks` and `selected` may be null. `selected` has entries, or with a `ratio` of zero, positions.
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

// With this, a sequence's ring is its tail and its entries are its sink.
struct Packed {
    // The batch's own records.
    const float* records;
    u64* reads;
    int tail, sink;
    PackedKvLayout record;
    // The states are rings of records.
    Sequences sequences;
};

// Finite, so that a share with no visible key gives no NaN.
constexpr float NO_PEAK = -3e38f;

template <int CHUNKS, int OWN> struct Memory {
    ChunkRow queries[CHUNKS][16 * OWN], chunk[KEYS], weights[16 * OWN];
    const float *keys[KEYS], *values[KEYS];
    // A key is seen by `span` positions, from `since` on.
    int since[KEYS];
    u32 span[KEYS];
    // Packed entries, by the warp that found them.
    u64 reads[KEYS / 32];
    // What each query's sums shrink by with this tile.
    float shrinks[16 * OWN];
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

// As `stage_chunk`, for one entry of each record. A thread unpacks one group.
DEVICE void unpack_chunk(ChunkRow* to, int chunk, const float* const* records, Entry entry, int width) {
    constexpr int GROUPS = CHUNK / GROUP;
    static_assert(THREADS == KEYS * GROUPS);
    int key = threadIdx.x / GROUPS, column = threadIdx.x % GROUPS * GROUP, channel = chunk * CHUNK + column;
    float values[GROUP] = {};
    if (records[key] && channel < width)
        entry.unpack(reinterpret_cast<const u8*>(records[key]), channel / GROUP, values);
#pragma unroll
    for (int at = 0; at < GROUP; at += 4)
        write(&to[key][column + at], float4{values[at], values[at + 1], values[at + 2], values[at + 3]});
}

// What turns a weighted sum of values into the result.
DEVICE float final_gain(const Attention& attention, int head, float peak, float mass) {
    return 1 / (mass + (attention.sinks ? expf(attention.sinks[head] - peak) : 0));
}

template <int CHUNKS, int OWN, bool PACKED, bool HALF = false>
DEVICE void attend(const Attention& attention, const Sequences& sequences, const Packed* packed) {
    wait_for_inputs();
    Memory<CHUNKS, OWN>& memory = shared<Memory<CHUNKS, OWN>>();
    typedef HalfTile<OWN> Tile;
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
    if (PACKED && threadIdx.x < KEYS / 32) memory.reads[threadIdx.x] = 0;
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
    // The tiles have the records, filled up to a whole tile, then the recent positions, then the entries.
    int records = 0, entries, reach = attention.window;
    if (PACKED) {
        int later = max(oldest, packed->sink);
        records = max(position + tokens - packed->tail - later + KEYS - 1, 0) / KEYS * KEYS;
        entries = oldest < packed->sink ? min(position + tokens, packed->sink) : 0;
        reach = packed->tail, oldest = max(position - (reach - 1), packed->sink);
    } else {
        entries = attention.ratio ? (position + tokens) / attention.ratio : 0;
        entries = min(entries, attention.selected ? attention.top_k : run.entry_rows);
    }
    int recent = reach ? max(position + tokens - oldest, 0) : 0;
    const float* selected = attention.selected;
    if (selected) selected += i64(run.first_row + first_token) * attention.top_k;
    // Kept positions are looked up in an F32 cache. A packed one is read whole, and the others are hidden.
    bool gathers = !PACKED && selected && !attention.ratio;
    if (gathers) recent = min(recent, attention.top_k);
    auto is_kept = [&](int stored) { return !selected || lists(selected, attention.top_k, stored); };
    float sums[CHUNKS][OWN][4] = {}, peaks[OWN], masses[OWN] = {};
#pragma unroll
    for (float& peak : peaks) peak = NO_PEAK;

#pragma unroll 1
    for (int first = blockIdx.y * KEYS - records; first < recent + entries; first += gridDim.y * KEYS) {
        bool unpacks = PACKED && first < 0;
        if (threadIdx.x < KEYS) {
            int index = first + threadIdx.x, since = oldest + index, entry = index - recent, span = reach;
            const float *key = nullptr, *value = nullptr;
            if (unpacks) {
                // The last record is the one that the last token's tail has just let go of.
                int words = packed->record.words, stride = attention.kv_heads * words;
                since = position + tokens + index, span = attention.window - packed->tail;
                int stored = since - packed->tail;
                if (stored >= packed->sink && position - stored < attention.window && is_kept(stored))
                    key = value = Run(packed->sequences).find(stored, packed->records, stride, 0, stride) +
                                  kv_head * words;
                int readers = min(position + tokens - since, span) - max(position - since, 0);
                readers = warp_reduce(key && first_head == 0 ? readers : 0, Sum());
                if (lane_index() == 0) memory.reads[warp_index()] += 2 * readers;
            } else if (index < recent) {
                int stride = attention.kv_heads * width;
                if (gathers) since = selected[index];
                if (gathers ? since >= 0 : !PACKED || is_kept(since)) {
                    key = run.find(since, attention.keys, stride, 0, attention.stride) + kv_head * width;
                    value =
                        run.find(since, attention.values, stride, attention.value_column, attention.stride) +
                        kv_head * width;
                }
            } else if (PACKED && entry < entries && is_kept(entry)) {
                key = run.entries + i64(entry) * attention.stride + kv_head * width;
                value = key + attention.value_column, since = entry, span = attention.window;
            } else if (!PACKED && entry < entries) {
                if (selected) entry = selected[entry];
                if (entry >= 0 && entry < run.entry_rows)
                    key = value = run.entries + i64(entry) * attention.stride;
                since = (entry + 1) * attention.ratio - 1, span = 0x7FFFFFFF;
            }
            memory.keys[threadIdx.x] = key, memory.values[threadIdx.x] = value,
            memory.since[threadIdx.x] = since, memory.span[threadIdx.x] = key ? span : 0;
        }
        __syncthreads();

        float dots[OWN][4] = {};
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; chunk++) {
            if (unpacks)
                unpack_chunk(memory.chunk, chunk, memory.keys, packed->record.key, packed->record.width);
            else stage_chunk<KEYS>(memory.chunk, chunk, width, [&](int key) { return memory.keys[key]; });
            __syncthreads();
            if (HALF) Tile::add_dots(dots, memory.queries[chunk], memory.chunk);
            else add_dots(dots, memory.queries[chunk], memory.chunk);
            __syncthreads();
        }
        if (HALF) Tile::regroup(dots, memory.weights, across(), 16);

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
            if (HALF && across() == 0) memory.shrinks[query] = shrink;
#pragma unroll
            for (int index = 0; index < 4 * CHUNKS; index++)
                if (!HALF) sums[index / 4][own][index % 4] *= shrink;
        }

#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (chunk >= chunks) break;
            if (unpacks)
                unpack_chunk(memory.chunk, chunk, memory.values, packed->record.value, packed->record.width);
            else stage_chunk<KEYS>(memory.chunk, chunk, width, [&](int key) { return memory.values[key]; });
            __syncthreads();
            if (HALF) {
                Tile::scale(sums[chunk], memory.shrinks);
                Tile::add_values(sums[chunk], memory.weights, memory.chunk);
            } else {
                add_values(sums[chunk], memory.weights, memory.chunk);
            }
            __syncthreads();
        }
    }
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++)
        if (HALF && chunk < chunks) Tile::regroup(sums[chunk], memory.queries[chunk], 4 * across(), 1);

    if (PACKED && threadIdx.x == 0 && records) atomicAdd(packed->reads, memory.reads[0] + memory.reads[1]);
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
