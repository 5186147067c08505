// Rounding with error feedback. A *panel* is WIDTH rows of a matrix, stored column after column, and
// `owners` names the square matrices that it is solved with. Work goes a *span* of columns at a time.
#include "scale_search.cuh"

constexpr int WIDTH = 64, SPAN = 128;

DEVICE i64 place(int column, int columns) { return (i64(blockIdx.x) * columns + column) * WIDTH; }

// This panel's square matrix, or its transpose.
struct Square {
    const float* values;
    i64 down, across;
    DEVICE Square(const float* all, const int* owners, i64 size, bool turned)
        : values(all + owners[blockIdx.x] * size * size), down(turned ? size : 1), across(turned ? 1 : size) {
    }
    DEVICE float operator()(int row, int column) const { return values[row * down + column * across]; }
};

constexpr int TILE = 64, DEPTH = 16;

struct Tiles {
    float values[DEPTH][WIDTH];
    // The padding spreads a column over the banks.
    float matrix[DEPTH][TILE + 4];
};

// The known columns, which are whole runs of DEPTH, times the matrix's entries between them and the span.
KERNEL(feel_span, (Shape{THREADS, sizeof(Tiles), TILE}), const float* values, const float* matrices,
       const int* owners, float* felt, int columns, int known_start, int known_end, int start, int end,
       int turned) {
    wait_for_inputs();
    Tiles& tiles = shared<Tiles>();
    Square matrix(matrices, owners, columns, turned);
    int first = start + blockIdx.y * TILE, lanes = threadIdx.x % 16 * 4, own = threadIdx.x / 16 * 4;
    float sums[4][4] = {};
#pragma unroll 1
    for (int known = known_start; known < known_end; known += DEPTH) {
        write(&tiles.values[0][0] + 4 * threadIdx.x,
              read<float4>(values + place(known, columns) + 4 * threadIdx.x));
#pragma unroll
        for (int part = 0; part < DEPTH * TILE / THREADS; part++) {
            // Neighbouring threads read neighbouring entries.
            int at = part * THREADS + threadIdx.x;
            int depth = turned ? at / TILE : at % DEPTH, column = turned ? at % TILE : at / DEPTH;
            tiles.matrix[depth][column] = matrix(known + depth, min(first + column, end - 1));
        }
        __syncthreads();
#pragma unroll
        for (int depth = 0; depth < DEPTH; depth++) {
            float4 left = read<float4>(&tiles.values[depth][lanes]),
                   right = read<float4>(&tiles.matrix[depth][own]);
            float rows[4] = {left.x, left.y, left.z, left.w},
                  entries[4] = {right.x, right.y, right.z, right.w};
#pragma unroll
            for (int at = 0; at < 16; at++)
                sums[at / 4][at % 4] = fmaf(entries[at / 4], rows[at % 4], sums[at / 4][at % 4]);
        }
        __syncthreads();
    }
#pragma unroll
    for (int column = 0; column < 4; column++) {
        float4 four = {sums[column][0], sums[column][1], sums[column][2], sums[column][3]};
        write(felt + place(first - start + own + column, SPAN) + lanes, four);
    }
}

// One span of a triangular solve: upwards with the lower factor, or downwards with its transpose.
KERNEL(substitute_span, (Shape{WIDTH, sizeof(float[SPAN][WIDTH])}), float* values, const float* factors,
       const int* owners, const float* felt, int columns, int start, int end, int upwards) {
    wait_for_inputs();
    Column solved = {&shared<float>() + threadIdx.x, WIDTH};
    Square factor(factors, owners, columns, upwards);
    auto column_of = [&](int step) { return upwards ? start + step : end - 1 - step; };
#pragma unroll 1
    for (int step = 0; step < end - start; step++) {
        int column = column_of(step);
        float& value = values[place(column, columns) + threadIdx.x];
        float rest = value - felt[place(column - start, SPAN) + threadIdx.x];
#pragma unroll 4
        for (int before = 0; before < step; before++)
            rest -= solved[before] * factor(column_of(before), column);
        value = solved[step] = rest / factor(column, column);
    }
}

// Shrinks a row's moves until none is over the limit, and adds them.
KERNEL(apply_moves, Shape{WIDTH}, float* weights, const float* moves, const float* limits, int columns) {
    wait_for_inputs();
    float largest = 0, limit = limits[blockIdx.x];
    for (int column = 0; column < columns; column++)
        largest = fmaxf(largest, fabsf(moves[place(column, columns) + threadIdx.x]));
    float share = largest > limit ? limit / largest : 1;
    for (int column = 0; column < columns; column++)
        weights[place(column, columns) + threadIdx.x] += share * moves[place(column, columns) + threadIdx.x];
}

// A *team* of threads has one row, and each of them tries one scale.
constexpr int TEAM = 16, TEAMS = 8;

struct Row {
    float felt[SPAN], targets[MAX_GROUP], levels[MAX_GROUP], changes[MAX_GROUP];
};

struct Search {
    Row rows[TEAMS];
    float levels[MAX_GROUP][TEAM * TEAMS], errors[MAX_GROUP][TEAM * TEAMS];
};

// Turns what a group feels of the other groups' errors into the moves to its best values. In descent, it
// returns how far the loss would fall.
DEVICE float best_moves(const Feedback& feedback, int group, const float* felt, float* moves, bool descends) {
    float fall = 0;
#pragma unroll 1
    for (int index = 0; index < group; index++) {
        float slope = felt[index];
        for (int before = 0; descends && before < index; before++)
            slope -= moves[before] * (feedback.carry[index][before] * feedback.cost[before]);
        moves[index] = slope / (descends ? feedback.cost[index] : sqrtf(feedback.cost[index]));
        fall += slope * moves[index];
    }
#pragma unroll 1
    for (int index = group - 1; index >= 0; index--) {
        float move = moves[index];
        for (int earlier = index + 1; earlier < group; earlier++)
            move -= moves[earlier] * feedback.carry[earlier][index];
        moves[index] = move;
    }
    return fall;
}

template <class T> DEVICE T from_member(T value, int member) {
    return __shfl_sync(~0u, value, lane_index() / TEAM * TEAM + member);
}

// Leaves the best levels in the row, and gives every member their scale and loss.
DEVICE float best_scale(const Grid& grid, Row& row, const Feedback& feedback, Scale units, Scale& best) {
    Search& search = shared<Search>();
    Column levels = {search.levels[0] + threadIdx.x, TEAM * TEAMS};
    Column errors = {search.errors[0] + threadIdx.x, TEAM * TEAMS};
    int member = threadIdx.x % TEAM;
    float least = infinity();
#pragma unroll 1
    for (int round = 0; round <= grid.refits; round++) {
        Scale scale = {};
        float loss = infinity();
        if (member < (round == 0 ? grid.trial_count : 1)) {
            scale = round == 0 ? trial_scale(grid, grid.trials[member], row.targets, units)
                               : refitted_scale(grid, row.targets, row.levels, feedback.cost, units);
            loss = fminf(round_group(grid, row.targets, feedback, scale, levels, errors), infinity());
        }
        int winner = ranked_index(warp_reduce<TEAM>(ranking(-loss, member), Largest()));
        loss = from_member(loss, winner);
        scale = {from_member(scale.step, winner), from_member(scale.offset, winner)};
        if (round == 0 || loss < least) {
            least = loss, best = scale;
            for (int index = 0; member == winner && index < grid.group; index++)
                row.levels[index] = levels[index];
        }
        __syncwarp();
    }
    return least;
}

// Rounds a span's groups: from the last with the factor, or in descent from the first with the Gram matrix.
KERNEL(round_span, (Shape{TEAM * TEAMS, sizeof(Search), TEAMS}), IN_PLACE Grid grid, const float* weights,
       const float* units, const float* felt, const float* matrices, const Feedback* feedbacks,
       const int* owners, float* errors, float* levels, float* scales, int columns, int start, int end,
       int descends) {
    wait_for_inputs();
    Row& row = shared<Search>().rows[threadIdx.x / TEAM];
    Square matrix(matrices, owners, columns, false);
    int member = threadIdx.x % TEAM, lane = blockIdx.y * TEAMS + threadIdx.x / TEAM;
    int group = grid.group, groups = columns / group;
    for (int column = member; column < end - start; column += TEAM)
        row.felt[column] = felt[place(column, SPAN) + lane];
#pragma unroll 1
    for (int done = 0; done < end - start; done += group) {
        int first = descends ? start + done : end - group - done;
        const Feedback& feedback = feedbacks[i64(owners[blockIdx.x]) * groups + first / group];
        i64 values_at = place(first, columns) + lane,
            scale_at = place(2 * (first / group), 2 * groups) + lane;
        __syncwarp();
        float fall =
            member == 0 ? best_moves(feedback, group, row.felt + first - start, row.targets, descends) : 0;
        fall = from_member(fall, 0);
        __syncwarp();
        for (int index = member; index < group; index += TEAM)
            row.targets[index] += weights[values_at + index * WIDTH] - errors[values_at + index * WIDTH];
        __syncwarp();

        Scale scale;
        float loss = best_scale(grid, row, feedback, {units[scale_at], units[scale_at + WIDTH]}, scale);
        bool is_kept = !descends || loss < grid.clearly_below * fall;
        if (is_kept && member == 0) scales[scale_at] = scale.step, scales[scale_at + WIDTH] = scale.offset;
        for (int index = member; is_kept && index < group; index += TEAM) {
            i64 at = values_at + index * WIDTH;
            float error = weights[at] - (row.levels[index] * scale.step - scale.offset);
            row.changes[index] = error - errors[at];
            errors[at] = error, levels[at] = row.levels[index];
        }
        __syncwarp();
        int rest_start = descends ? first + group : start, rest_end = descends ? end : first;
        for (int column = rest_start + member; is_kept && column < rest_end; column += TEAM) {
            float sum = row.felt[column - start];
#pragma unroll 4
            for (int index = 0; index < group; index++)
                sum = fmaf(row.changes[index], matrix(first + index, column), sum);
            row.felt[column - start] = sum;
        }
    }
}
