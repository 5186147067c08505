// A cache's entries: pooling and storing them, and the lightning indexer that picks among them.
#include "key_tiles.cuh"
#include "sequences.cuh"

struct Compressor {
    // `position_bias` and `norm` may be null.
    const float *values, *gates, *position_bias, *norm;
    int ratio, overlaps, in_halves, entry_stride;
    float epsilon;
};

// A block for each group that the run may finish.
KERNEL(compress, REDUCING, IN_PLACE Compressor compressor, IN_PLACE Rope rope, IN_PLACE Sequences sequences) {
    wait_for_inputs();
    Run run(sequences);
    int ratio = compressor.ratio, group = run.first_position / ratio + blockIdx.x, start = group * ratio;
    if (start + ratio > run.first_position + run.rows || group >= run.entry_rows) return;
    int width = rope.head_dim, columns = compressor.overlaps ? 2 * width : width;
    float *entry = run.entries + i64(group) * compressor.entry_stride, squares = 0;
    for (int channel = threadIdx.x; channel < width; channel += THREADS) {
        float peak = -3e38f, mass = 0, sum = 0;
#pragma unroll 4
        for (int member = compressor.overlaps ? max(start - ratio, 0) : start; member < start + ratio;
             member++) {
            int column = channel + (compressor.overlaps && member >= start ? width : 0);
            float value = run.find(member, compressor.values, columns, 0, 2 * columns)[column];
            float gate = 0;
            if (compressor.position_bias)
                gate = run.find(member, compressor.gates, columns, columns, 2 * columns)[column] +
                       compressor.position_bias[member % ratio * columns + column];
            float higher = fmaxf(peak, gate), shrink = expf(peak - higher), weight = expf(gate - higher);
            peak = higher, mass = fmaf(mass, shrink, weight), sum = fmaf(sum, shrink, weight * value);
        }
        entry[channel] = sum /= mass;
        squares = fmaf(sum, sum, squares);
    }
    float gain = 1 / sqrtf(block_reduce(squares, Sum()) / width + compressor.epsilon);
    for (int channel = threadIdx.x; compressor.norm && channel < width; channel += THREADS)
        entry[channel] = entry[channel] * gain * compressor.norm[channel];
    __syncthreads();
    int pair = threadIdx.x;
    if (pair >= rope.pairs) return;
    if (compressor.in_halves) rope.turn(entry[pair], entry[pair + rope.pairs], pair, start);
    else rope.rotate(entry, pair, start);
}

KERNEL(store_entries, ELEMENTWISE, const float* rows, int width, int entry_stride, int ratio,
       IN_PLACE Sequences sequences) {
    wait_for_inputs();
    Run run(sequences);
    int position = run.first_position + blockIdx.x, entry = position / ratio;
    if (blockIdx.x >= run.rows || (position + 1) % ratio || entry >= run.entry_rows) return;
    rows += i64(run.first_row + blockIdx.x) * width;
    for_own_columns(width,
                    [&](int column) { run.entries[i64(entry) * entry_stride + column] = rows[column]; });
}

KERNEL(previous_rows, ELEMENTWISE, const float* x, float* out, int width, IN_PLACE Sequences sequences) {
    wait_for_inputs();
    Run run(sequences);
    if (blockIdx.x >= run.rows) return;
    int position = run.first_position + blockIdx.x;
    const float* before = position ? run.find(position - 1, x, width, 0, width) : nullptr;
    out += i64(run.first_row + blockIdx.x) * width;
    for_own_columns(width, [&](int column) { out[column] = before ? before[column] : 0; });
}

struct Indexer {
    // `candidates` may be null.
    const float *queries, *weights, *candidates;
    // A row of `score_stride` for each token, as `sortable` gives them.
    u32* scores;
    float* out;
    // `run_length` is zero where single entries are kept.
    int heads, head_dim, entry_stride, score_stride, ratio, top_k, run_length;
    int candidate_count, candidate_length;

    DEVICE int visible(const Run& run) const {
        return min((run.first_position + int(blockIdx.x) + 1) / ratio, run.entry_rows);
    }

    DEVICE int choices(int visible) const {
        return run_length ? (visible + run_length - 1) / run_length : visible;
    }

    DEVICE bool is_candidate(i64 row, int entry) const {
        return !candidates ||
               lists(candidates + row * candidate_count, candidate_count, entry / candidate_length);
    }
};

struct ScoringMemory {
    ChunkRow queries[64], keys[KEYS];
    float parts[16][KEYS];
};

// A block takes one token and every `gridDim.y`th tile of its entries. A head's score never leaves registers.
KERNEL(score_entries, (Shape{THREADS, sizeof(ScoringMemory), KEYS, 1, 2}), IN_PLACE Indexer indexer,
       IN_PLACE Sequences sequences) {
    wait_for_inputs();
    ScoringMemory& memory = shared<ScoringMemory>();
    Run run(sequences);
    int visible = indexer.visible(run), width = indexer.head_dim;
    if (blockIdx.x >= run.rows || indexer.choices(visible) <= indexer.top_k) return;
    i64 row = run.first_row + blockIdx.x;
#pragma unroll 1
    for (int first = blockIdx.y * KEYS; first < visible; first += gridDim.y * KEYS) {
        float totals[4] = {};
#pragma unroll 1
        for (int first_head = 0; first_head < indexer.heads; first_head += 64) {
            int heads = indexer.heads - first_head;
            const float* queries = indexer.queries + (row * indexer.heads + first_head) * width;
            const float* keys = run.entries + i64(first) * indexer.entry_stride;
            float dots[4][4] = {};
#pragma unroll 1
            for (int chunk = 0; chunk * CHUNK < width; chunk++) {
                stage_chunk<64>(memory.queries, chunk, width,
                                [&](int head) { return head < heads ? queries + head * width : nullptr; });
                stage_chunk<KEYS>(memory.keys, chunk, width, [&](int key) {
                    return first + key < visible ? keys + key * indexer.entry_stride : nullptr;
                });
                __syncthreads();
                add_dots(dots, memory.queries, memory.keys);
                __syncthreads();
            }
#pragma unroll
            for (int own = 0; own < 4; own++) {
                int head = 4 * down() + own;
                float weight = head < heads ? indexer.weights[row * indexer.heads + first_head + head] : 0;
#pragma unroll
                for (int key = 0; key < 4; key++)
                    totals[key] = fmaf(weight, dots[own][key] < 0 ? 0 : dots[own][key], totals[key]);
            }
        }
#pragma unroll
        for (int key = 0; key < 4; key++) memory.parts[down()][across() + 16 * key] = totals[key];
        __syncthreads();
        if (threadIdx.x < KEYS && first + threadIdx.x < visible) {
            float score = 0;
            for (int part = 0; part < 16; part++) score += memory.parts[part][threadIdx.x];
            int entry = first + threadIdx.x;
            indexer.scores[row * indexer.score_stride + entry] =
                indexer.is_candidate(row, entry) ? sortable(score) : 0;
        }
    }
}

struct KeepingMemory {
    int warp_totals[WARPS], counts[THREADS], digit, wanted;
};

// The sum of `value` over the threads before this one.
DEVICE int sum_before(int value, KeepingMemory& memory) {
    int sum = value, lane = lane_index();
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        int earlier = __shfl_sync(~0u, sum, max(lane - distance, 0));
        if (lane >= distance) sum += earlier;
    }
    if (lane == 31) memory.warp_totals[warp_index()] = sum;
    __syncthreads();
    for (int warp = 0; warp < warp_index(); warp++) sum += memory.warp_totals[warp];
    __syncthreads();
    return sum - value;
}

// A block for each token. Finds the lowest kept score a byte at a time, then lists the entries in order.
KERNEL(keep_entries, (Shape{THREADS, sizeof(KeepingMemory)}), IN_PLACE Indexer indexer,
       IN_PLACE Sequences sequences) {
    wait_for_inputs();
    KeepingMemory& memory = shared<KeepingMemory>();
    Run run(sequences);
    if (blockIdx.x >= run.rows) return;
    int choices = indexer.choices(indexer.visible(run)), own = threadIdx.x;
    float* out = indexer.out + i64(run.first_row + blockIdx.x) * indexer.top_k;
    if (choices <= indexer.top_k) {
        for (int place = own; place < indexer.top_k; place += THREADS)
            out[place] = place < choices ? place : -1;
        return;
    }

    const u32* scores = indexer.scores + i64(run.first_row + blockIdx.x) * indexer.score_stride;
    auto score_of = [&](int choice) {
        if (!indexer.run_length) return scores[choice];
        if (choice == choices - 1) return ~0u;
        u32 best = 0;
        for (int at = 0; at < indexer.run_length; at++)
            best = max(best, scores[choice * indexer.run_length + at]);
        return best;
    };
    u32 lowest = 0, known = 0;
    // How many are still to be kept among the scores that start as `lowest` does.
    int wanted = indexer.top_k;
#pragma unroll 1
    for (int shift = 24; shift >= 0; known |= 0xFFu << shift, shift -= 8) {
        memory.counts[own] = 0;
        __syncthreads();
#pragma unroll 4
        for (int entry = own; entry < choices; entry += THREADS)
            if ((score_of(entry) & known) == lowest)
                atomicAdd(memory.counts + (~score_of(entry) >> shift & 0xFF), 1);
        __syncthreads();
        int count = memory.counts[own], higher = sum_before(count, memory);
        if (higher < wanted && wanted <= higher + count)
            memory.digit = 0xFF - own, memory.wanted = wanted - higher;
        __syncthreads();
        lowest |= u32(memory.digit) << shift, wanted = memory.wanted;
    }

    int span = (choices + THREADS - 1) / THREADS, begin = own * span, end = min(begin + span, choices);
    int above = 0, level = 0;
    for (int entry = begin; entry < end; entry++)
        above += score_of(entry) > lowest, level += score_of(entry) == lowest;
    level = sum_before(level, memory);
    int place = sum_before(above, memory) + min(level, wanted);
    for (int entry = begin; entry < end; entry++)
        if (score_of(entry) > lowest || (score_of(entry) == lowest && level++ < wanted)) out[place++] = entry;
}

KERNEL(positions_in_blocks, ELEMENTWISE, const float* selected, const int* positions, float* out, int top_k,
       int length) {
    wait_for_inputs();
    int columns = (top_k + 1) * length - 1, seen = positions[blockIdx.x] + 1,
        kept = min(seen / length, top_k);
    selected += i64(blockIdx.x) * top_k, out += i64(blockIdx.x) * columns;
    for_own_columns(columns, [&](int column) {
        int place = column / length, block = place < kept ? int(selected[place]) : seen / length;
        int position = block * length + column % length;
        out[column] = place <= kept && position < seen ? position : -1;
    });
}
