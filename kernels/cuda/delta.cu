// The gated delta rule.
#include "sequences.cuh"

struct DeltaRule {
    const float *mixed, *alpha, *beta, *step_bias, *decay;
    float* out;
    int key_heads, value_heads, key_dim, value_dim;
    float epsilon;
};

constexpr int MAX_KEY_DIM = 128;
// A block keeps 32 columns of one head's state in registers. Eight lanes share each column.
constexpr int COLUMNS = 32;
constexpr int SHARERS = THREADS / COLUMNS;
constexpr int HELD = MAX_KEY_DIM / SHARERS;
// Tokens staged at a time.
constexpr int STEPS = 16;

struct Steps {
    float queries[STEPS][MAX_KEY_DIM], keys[STEPS][MAX_KEY_DIM], values[STEPS][COLUMNS];
    float decays[STEPS], strengths[STEPS];
};

// A warp stages one head's query or key, normalised and padded with zeros.
DEVICE void stage_normalised(float* staged, const float* head, const DeltaRule& rule, float divisor) {
    float own[MAX_KEY_DIM / 32], energy = 0;
#pragma unroll
    for (int index = 0; index < MAX_KEY_DIM / 32; index++) {
        own[index] = 32 * index + lane_index() < rule.key_dim ? head[32 * index + lane_index()] : 0;
        energy = fmaf(own[index], own[index], energy);
    }
    float gain = 1 / sqrtf((warp_reduce(energy, Sum()) + rule.epsilon) * divisor);
#pragma unroll
    for (int index = 0; index < MAX_KEY_DIM / 32; index++)
        staged[32 * index + lane_index()] = own[index] * gain;
}

KERNEL(delta_rule, (Shape{THREADS, sizeof(Steps), COLUMNS}), IN_PLACE DeltaRule rule,
       IN_PLACE Sequences sequences) {
    wait_for_inputs();
    Steps& steps = shared<Steps>();
    const Sequence& run = sequences.all[blockIdx.z];
    int head = blockIdx.x, first_column = blockIdx.y * COLUMNS;
    int keys = rule.key_heads * rule.key_dim, values = rule.value_heads * rule.value_dim;
    int sharer = threadIdx.x % SHARERS, own_column = threadIdx.x / SHARERS;
    bool has_column = first_column + own_column < rule.value_dim;
    auto row_of = [&](int index) { return index * SHARERS + sharer; };

    float* stored = run.state + i64(head) * rule.key_dim * rule.value_dim + first_column + own_column;
    float state[HELD];
#pragma unroll
    for (int index = 0; index < HELD; index++)
        state[index] =
            has_column && row_of(index) < rule.key_dim ? stored[row_of(index) * rule.value_dim] : 0;

    for (int first = 0; first < run.rows; first += STEPS) {
        int count = min(STEPS, run.rows - first);
        for (int step = warp_index(); step < count; step += WARPS) {
            i64 row = run.first_row + first + step, scalar = row * rule.value_heads + head;
            const float* mixed = rule.mixed + row * (2 * keys + values);
            const float* query = mixed + head % rule.key_heads * rule.key_dim;
            stage_normalised(steps.queries[step], query, rule, rule.key_dim);
            stage_normalised(steps.keys[step], query + keys, rule, 1);
            int column = first_column + lane_index();
            steps.values[step][lane_index()] =
                column < rule.value_dim ? mixed[2 * keys + head * rule.value_dim + column] : 0;
            if (lane_index() == 0) {
                steps.decays[step] =
                    expf(softplus(rule.alpha[scalar] + rule.step_bias[head]) * rule.decay[head]);
                steps.strengths[step] = sigmoid(rule.beta[scalar]);
            }
        }
        __syncthreads();  // The steps are staged.

        for (int step = 0; step < count; step++) {
            float key[HELD], decay = steps.decays[step], recalled = 0, sum = 0;
#pragma unroll
            for (int index = 0; index < HELD; index++)
                recalled = fmaf(state[index], key[index] = steps.keys[step][row_of(index)], recalled);
            recalled = decay * warp_reduce<SHARERS>(recalled, Sum());
            float change = steps.strengths[step] * (steps.values[step][own_column] - recalled);
#pragma unroll
            for (int index = 0; index < HELD; index++) {
                state[index] = fmaf(decay, state[index], key[index] * change);
                sum = fmaf(state[index], steps.queries[step][row_of(index)], sum);
            }
            sum = warp_reduce<SHARERS>(sum, Sum());
            i64 row = run.first_row + first + step;
            if (has_column && sharer == 0)
                rule.out[row * values + head * rule.value_dim + first_column + own_column] = sum;
        }
        __syncthreads();  // Every warp has read them.
    }
#pragma unroll
    for (int index = 0; index < HELD; index++)
        if (has_column && row_of(index) < rule.key_dim) stored[row_of(index) * rule.value_dim] = state[index];
}
