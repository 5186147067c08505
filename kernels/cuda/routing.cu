// Choosing experts, sorting slots into tiles for them, and joining what they give.
#include "product.cuh"

// The same numbers as the host gives `Gating`.
enum Gating { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

// A warp for each token. With `fixed`, `experts` already holds the choices. `ranks` is scratch, as large
// as `logits`. There are at most 32 `groups`, or none.
KERNEL(route, Shape{32}, const float* logits, const float* bias, u32* ranks, float* experts, float* weights,
       int count, int top_k, int gating, int groups, int groups_used, int fixed, int normalised,
       float scale) {
    wait_for_inputs();
    logits += i64(blockIdx.x) * count, ranks += i64(blockIdx.x) * count;
    experts += i64(blockIdx.x) * top_k, weights += i64(blockIdx.x) * top_k;
    int lane = lane_index();
    float peak = -infinity(), mass = 0;
    if (gating == SOFTMAX) {
        for (int expert = lane; expert < count; expert += 32) peak = fmaxf(peak, logits[expert]);
        peak = warp_reduce(peak, Largest());
        for (int expert = lane; expert < count; expert += 32) mass += expf(logits[expert] - peak);
        mass = warp_reduce(mass, Sum());
    }
    auto score = [&](int expert) {
        float logit = logits[expert];
        return gating == SOFTMAX   ? expf(logit - peak) / mass
               : gating == SIGMOID ? sigmoid(logit)
                                   : sqrtf(softplus(logit));
    };

    if (!fixed) {
        int group_size = groups ? count / groups : count;
        u32 open_groups = 1;
        if (groups) {
            // A lane for each group.
            float best = -infinity(), second = -infinity();
            for (int expert = lane * group_size; lane < groups && expert < (lane + 1) * group_size;
                 expert++) {
                float key = score(expert) + bias[expert];
                second = fmaxf(second, fminf(best, key)), best = fmaxf(best, key);
            }
            u64 rank = lane < groups ? u64(sortable(best + second)) << 32 | ~u32(lane) : 0;
            open_groups = 0;
            for (int choice = 0; choice < groups_used; choice++)
                open_groups |= 1u << ranked_index(warp_reduce(open_groups >> lane & 1 ? 0 : rank, Largest()));
        }
        for (int expert = lane; expert < count; expert += 32) {
            float key = bias ? score(expert) + bias[expert] : logits[expert];
            ranks[expert] = sortable(open_groups >> expert / group_size & 1 ? key : -infinity());
        }
        u64 ceiling = ~0ull;
        for (int choice = 0; choice < top_k; choice++) {
            u64 best = 0;
            for (int expert = lane; expert < count; expert += 32) {
                u64 rank = u64(ranks[expert]) << 32 | ~u32(expert);
                if (rank < ceiling) best = max(best, rank);
            }
            ceiling = warp_reduce(best, Largest());
            if (lane == choice % 32) experts[choice] = ranked_index(ceiling);
        }
    }
    float total = 0;
    for (int choice = lane; choice < top_k; choice += 32)
        total += weights[choice] = score(min(max(int(experts[choice]), 0), count - 1));
    total = normalised ? warp_reduce(total, Sum()) + 1e-20f : 1;
    for (int choice = lane; choice < top_k; choice += 32) weights[choice] = weights[choice] / total * scale;
}

// One block gives each matrix whole tiles of `tokens` places. The order within a matrix's tiles varies
// from run to run, and no result depends on it. `cursors` is scratch, one for each matrix.
KERNEL(sort_slots, PLAIN, IN_PLACE Product product, int* tile_slots, int* tile_matrices, int* cursors,
       int tiles, int tokens) {
    wait_for_inputs();
    int matrices = product.weights.matrices;
    for (int matrix = threadIdx.x; matrix < matrices; matrix += THREADS) cursors[matrix] = 0;
    for (int tile = threadIdx.x; tile < tiles; tile += THREADS) tile_matrices[tile] = -1;
    for (int place = threadIdx.x; place < tiles * tokens; place += THREADS) tile_slots[place] = -1;
    __syncthreads();
    for (int slot = threadIdx.x; slot < product.slots; slot += THREADS)
        atomicAdd(cursors + product.matrix_of_slot(slot), 1);
    __syncthreads();
    for (int first = 0, taken = 0; warp_index() == 0 && first < matrices; first += 32) {
        int lane = lane_index(), matrix = first + lane;
        int own = matrix < matrices ? (cursors[matrix] + tokens - 1) / tokens : 0, end = own;
        for (int distance = 1; distance < 32; distance *= 2) {
            int before = __shfl_sync(~0u, end, max(lane - distance, 0));
            if (lane >= distance) end += before;
        }
        end += taken;
        if (matrix < matrices) cursors[matrix] = (end - own) * tokens;
        for (int tile = end - own; tile < end; tile++) tile_matrices[tile] = matrix;
        taken = __shfl_sync(~0u, end, 31);
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < product.slots; slot += THREADS)
        tile_slots[atomicAdd(cursors + product.matrix_of_slot(slot), 1)] = slot;
}

KERNEL(join_slots, ELEMENTWISE, const float* slots, const float* weights, float* out, int columns,
       int top_k) {
    wait_for_inputs();
    slots += i64(blockIdx.x) * top_k * columns, weights += i64(blockIdx.x) * top_k;
    for_own_columns(columns, [&](int column) {
        float sum = 0;
#pragma unroll 4
        for (int choice = 0; choice < top_k; choice++)
            sum = fmaf(weights[choice], slots[i64(choice) * columns + column], sum);
        out[i64(blockIdx.x) * columns + column] = sum;
    });
}

KERNEL(add_expert_biases, ELEMENTWISE, float* slots, const float* biases, const float* experts, int columns) {
    wait_for_inputs();
    slots += i64(blockIdx.x) * columns, biases += i64(experts[blockIdx.x]) * columns;
    for_own_columns(columns, [&](int column) { slots[column] += biases[column]; });
}
