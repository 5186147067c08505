// Rounding with error feedback, a *span* of columns at a time.
#include "scale_search.cuh"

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

// The scale that one member has tried.
struct Candidate {
    Scale scale;
    float loss;
};

DEVICE Candidate candidate_of(Candidate own, int member) {
    return {{from_member(own.scale.step, member), from_member(own.scale.offset, member)},
            from_member(own.loss, member)};
}

DEVICE int member_with_least(float loss) {
    return ranked_index(warp_reduce<TEAM>(ranking(-loss, threadIdx.x % TEAM), Largest()));
}

// Tries the type's scales, or else those of a shortlist, and then refits the best. Each refit takes a member
// of its own. It leaves the best levels in the row, and gives every member their scale and loss.
DEVICE Candidate best_scale(const Grid& grid, Row& row, const Feedback& feedback, Scale units,
                            const Scale* shortlist, Candidate& own) {
    Search& search = shared<Search>();
    Column levels = {search.levels[0] + threadIdx.x, TEAM * TEAMS};
    Column errors = {search.errors[0] + threadIdx.x, TEAM * TEAMS};
    int member = threadIdx.x % TEAM;
    int trials = shortlist ? grid.shortlist : grid.trial_count,
        refits = shortlist ? min(grid.refits, 1) : grid.refits;
    Candidate best;
    own = {{}, infinity()};
#pragma unroll 1
    for (int round = 0; round <= refits; round++) {
        bool tries = round == 0 ? member < trials : member == trials + round - 1;
        if (tries) {
            if (round > 0) own.scale = refitted_scale(grid, row.targets, row.levels, feedback.cost, units);
            else if (shortlist) own.scale = shortlist[member];
            else own.scale = trial_scale(grid, grid.trials[member], row.targets, units);
            own.loss = fminf(round_group(grid, row.targets, feedback, own.scale, levels, errors), infinity());
        }
        __syncwarp();
        int winner = member_with_least(own.loss);
        best = candidate_of(own, winner);
        for (int index = 0; tries && member == winner && index < grid.group; index++)
            row.levels[index] = levels[index];
        __syncwarp();
    }
    return best;
}

// The best scales in order, each only once. Where there are too few, the first trial's fills in.
DEVICE void store_shortlist(const Grid& grid, Candidate own, Scale* shortlist, bool stores) {
#pragma unroll 1
    for (int rank = 0; rank < grid.shortlist; rank++) {
        Candidate next = candidate_of(own, member_with_least(own.loss));
        if (stores) shortlist[rank] = next.scale;
        if (own.loss == next.loss) own.loss = infinity();
    }
}

// Each matrix has `count` lines in each array, as in solver_rows.cu.
struct Lines {
    const float *weights, *felt;
    float* errors;
    // What one span has added to its errors. A line is SPAN long.
    float* changes;
    // For each group, the scales that descent tries.
    Scale* shortlists;
    const int *rows, *orders;
    int count, columns;
};

// In the source's order of rows and columns. A type may have no units or offsets.
struct Found {
    const Scale* units;
    signed char* codes;
    float *steps, *offsets;
};

// Rounds a span's groups in the lines from `first_line` to `end_line`: from the last group with the factor,
// or in descent from the first with the Gram matrix.
KERNEL(round_span, (Shape{TEAM * TEAMS, sizeof(Search), TEAMS}), IN_PLACE Grid grid, IN_PLACE Lines lines,
       IN_PLACE Found found, IN_PLACE Each matrix, IN_PLACE Each feedbacks, int first_line, int end_line,
       int start, int end, int descends) {
    wait_for_inputs();
    Row& row = shared<Search>().rows[threadIdx.x / TEAM];
    int member = threadIdx.x % TEAM, group = grid.group, columns = lines.columns;
    // A team past the end keeps its warp company on the last line, and stores nothing.
    int own = first_line + blockIdx.x * TEAMS + threadIdx.x / TEAM;
    bool has_line = own < end_line;
    own = min(own, end_line - 1);
    i64 line = i64(blockIdx.z) * lines.count + own,
        source_row = i64(blockIdx.z) * lines.count + lines.rows[own];
    const float* weights = lines.weights + line * columns;
    float *errors = lines.errors + line * columns, *changes = lines.changes + line * SPAN;
    const int* order = lines.orders + i64(blockIdx.z) * columns;
    const float* entries = matrix.row(0);
    for (int column = member; column < end - start; column += TEAM)
        row.felt[column] = lines.felt[line * columns + start + column];
#pragma unroll 1
    for (int done = 0; done < end - start; done += group) {
        int first = descends ? start + done : end - group - done;
        const Feedback& feedback = *reinterpret_cast<const Feedback*>(feedbacks.row(first / group));
        __syncwarp();
        float fall =
            member == 0 ? best_moves(feedback, group, row.felt + first - start, row.targets, descends) : 0;
        fall = from_member(fall, 0);
        __syncwarp();
        for (int index = member; index < group; index += TEAM)
            row.targets[index] += weights[first + index] - (has_line ? errors[first + index] : 0);
        __syncwarp();

        Scale units = {};
        if (found.units) units = found.units[source_row * (columns / grid.block) + order[first] / grid.block];
        Scale* shortlist = lines.shortlists + (line * (columns / group) + first / group) * grid.shortlist;
        Candidate tried;
        auto [scale, loss] = best_scale(grid, row, feedback, units, descends ? shortlist : nullptr, tried);
        if (!descends) store_shortlist(grid, tried, shortlist, has_line && member == 0);
        bool is_kept = has_line && (!descends || loss < grid.share_to_beat * fall);
        if (is_kept && member == 0) {
            i64 at = source_row * (columns / group) + order[first] / group;
            found.steps[at] = scale.step;
            if (found.offsets) found.offsets[at] = scale.offset;
        }
        for (int index = member; has_line && index < group; index += TEAM) {
            int at = first + index;
            float error = weights[at] - (row.levels[index] * scale.step - scale.offset);
            changes[at - start] = row.changes[index] = is_kept ? error - errors[at] : 0;
            if (!is_kept) continue;
            errors[at] = error;
            found.codes[source_row * columns + order[at]] =
                __float2int_rn(row.levels[index] * grid.code_gain);
        }
        __syncwarp();
        int rest_start = descends ? first + group : start, rest_end = descends ? end : first;
        for (int column = rest_start + member; is_kept && column < rest_end; column += TEAM) {
            float sum = row.felt[column - start];
#pragma unroll 8
            for (int index = 0; index < group; index++)
                sum = fmaf(row.changes[index], entries[i64(first + index) * columns + column], sum);
            row.felt[column - start] = sum;
        }
    }
}
