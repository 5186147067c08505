// The gated delta rule.
#include "sequences.cuh"

struct DeltaRule {
    const float *mixed, *alpha, *beta, *step_bias, *decay;
    float* out;
    int key_heads, value_heads, key_dim, value_dim, key_run;
    // A `lower_bound` of zero is none.
    float epsilon, lower_bound;

    // The share of the state that a token keeps, by one of its `steps` values of alpha.
    DEVICE float decay_of(i64 row, int steps, int index, int head) const {
        float step = alpha[row * steps + index] + step_bias[index];
        return expf(lower_bound != 0 ? lower_bound * sigmoid(-step * decay[head])
                                     : softplus(step) * decay[head]);
    }
};

constexpr int MAX_KEY_DIM = 128;
// A block keeps 32 columns of one head's state in registers. Eight lanes share each column.
constexpr int COLUMNS = 32;
constexpr int SHARERS = THREADS / COLUMNS;
constexpr int HELD = MAX_KEY_DIM / SHARERS;
// Tokens staged at a time.
constexpr int STEPS = 16;

// `BY_ROW` says that each row of the state has a decay of its own.
template <bool BY_ROW> struct Steps {
    float queries[STEPS][MAX_KEY_DIM], keys[STEPS][MAX_KEY_DIM], values[STEPS][COLUMNS];
    float decays[STEPS][BY_ROW ? MAX_KEY_DIM : 1], strengths[STEPS];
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

template <bool BY_ROW> DEVICE void follow(const DeltaRule& rule, const Sequences& sequences) {
    wait_for_inputs();
    Steps<BY_ROW>& steps = shared<Steps<BY_ROW>>();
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
            const float* query = mixed + head / rule.key_run % rule.key_heads * rule.key_dim;
            stage_normalised(steps.queries[step], query, rule, rule.key_dim);
            stage_normalised(steps.keys[step], query + keys, rule, 1);
            int column = first_column + lane_index();
            steps.values[step][lane_index()] =
                column < rule.value_dim ? mixed[2 * keys + head * rule.value_dim + column] : 0;
            int decays = BY_ROW ? rule.key_dim : 1;
            for (int index = lane_index(); index < (BY_ROW ? MAX_KEY_DIM : 1); index += 32)
                steps.decays[step][index] = index < decays ? rule.decay_of(row, rule.value_heads * decays,
                                                                           head * decays + index, head)
                                                           : 0;
            if (lane_index() == 0) steps.strengths[step] = sigmoid(rule.beta[scalar]);
        }
        __syncthreads();  // The steps are staged.

        for (int step = 0; step < count; step++) {
            float key[HELD], decay = BY_ROW ? 1 : steps.decays[step][0], recalled = 0, sum = 0;
#pragma unroll
            for (int index = 0; index < HELD; index++)
                if (BY_ROW) state[index] *= steps.decays[step][row_of(index)];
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

KERNEL(delta_rule, (Shape{THREADS, sizeof(Steps<false>), COLUMNS}), IN_PLACE DeltaRule rule,
       IN_PLACE Sequences sequences) {
    follow<false>(rule, sequences);
}

KERNEL(delta_rule_by_row, (Shape{THREADS, sizeof(Steps<true>), COLUMNS}), IN_PLACE DeltaRule rule,
       IN_PLACE Sequences sequences) {
    follow<true>(rule, sequences);
}
