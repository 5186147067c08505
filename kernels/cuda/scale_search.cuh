// Rounds one group of one row under one scale. The host's `rounding` module explains the terms.
#pragma once
#include "fp4_rounding.cuh"
#include "solver.cuh"

constexpr int SIGN_RUN = 8;

// The same numbers as in the host code.
enum Steps { MULTIPLES, F16_STEPS, E4M3_STEPS, E8M0_STEPS };
enum Size { EXTREME, MAGNITUDE, RANGE, SPREAD };

struct Trial {
    float reach;
    int away;
    float centre;
};

struct Grid {
    const Trial* trials;
    // No entries for whole levels, entries of width 1 for sorted levels, and wider ones for a lattice.
    const float* table;
    int trial_count, entries, width, has_even_signs, group, block, steps, size, refits, shortlist;
    float low_level, high_level, low_multiple, high_multiple, peak_share, share_to_beat;
    // A block's largest size over its unit for steps, the like for offsets, and a code over its level.
    float step_reach, offset_reach, code_gain;
};

// A group's step and offset, or its block's unit for each.
struct Scale {
    float step, offset;
};

// A thread's own array in shared memory, interleaved with those of the other threads.
struct Column {
    float* first;
    int stride;
    DEVICE float& operator[](int index) const { return first[index * stride]; }
};

DEVICE float reciprocal(float value) { return fabsf(value) > 1e-30f ? 1 / value : 0; }
DEVICE float whole(float value, float low, float high) { return rintf(fminf(fmaxf(value, low), high)); }

DEVICE float nearest_f16(float value) {
    return widen<Half::F16>(round_pair<Half::F16>(fminf(fmaxf(value, -65504.0f), 65504.0f), 0));
}

DEVICE float stored_step(const Grid& grid, float step, int away, float unit) {
    switch (grid.steps) {
    case MULTIPLES: {
        float above = step * reciprocal(unit) + (away - grid.low_multiple);
        return unit * (whole(above, 0, grid.high_multiple - grid.low_multiple) + grid.low_multiple);
    }
    case F16_STEPS: return nearest_f16(step);
    case E4M3_STEPS: return e4m3(min(max(nearest_e4m3(step) + away, 1), 0x7E));
    default:
        return __uint_as_float(min(max(int(__float_as_uint(step * 1.4142135f) >> 23) + away, 2), 254) << 23);
    }
}

DEVICE float stored_offset(const Grid& grid, float offset, float unit) {
    return grid.size == RANGE ? unit * whole(offset * reciprocal(unit), 0, grid.high_multiple) : 0;
}

struct Extent {
    float low, high, size;
};

DEVICE Extent extent_of(const Grid& grid, const float* targets) {
    float low = 0, high = 0, squares = 0;
    for (int index = 0; index < grid.group; index++) {
        low = fminf(low, targets[index]), high = fmaxf(high, targets[index]);
        squares += targets[index] * targets[index];
    }
    float size = high > -low ? high : low;
    if (grid.size == MAGNITUDE) size = fabsf(size);
    if (grid.size == RANGE) size = high - low;
    if (grid.size == SPREAD) size = fmaxf(sqrtf(squares / grid.group), fabsf(size) * grid.peak_share);
    return {low, high, size};
}

DEVICE Scale trial_scale(const Grid& grid, Trial trial, const float* targets, Scale units) {
    Extent extent = extent_of(grid, targets);
    float step = stored_step(grid, extent.size / trial.reach, trial.away, units.step);
    return {step, stored_offset(grid, step * trial.centre - (extent.high + extent.low) / 2, units.offset)};
}

// The scale under which these levels come closest to the targets.
DEVICE Scale refitted_scale(const Grid& grid, const float* targets, const float* levels, const float* cost,
                            Scale units) {
    float total = 0, level = 0, target = 0, square = 0, product = 0;
    for (int index = 0; index < grid.group; index++) total += cost[index];
    for (int index = 0; index < grid.group; index++) {
        float share = cost[index] / total;
        level += share * levels[index], target += share * targets[index];
        square += share * levels[index] * levels[index], product += share * levels[index] * targets[index];
    }
    float mean = grid.size == RANGE ? level : 0;
    float exact = (product - mean * target) * reciprocal(square - mean * mean);
    float step = stored_step(grid, exact, 0, units.step);
    return {step, stored_offset(grid, step * mean - target, units.offset)};
}

DEVICE float nearest_level(const Grid& grid, float value) {
    if (grid.entries == 0) return whole(value, grid.low_level, grid.high_level);
    int at = 0;
#pragma unroll
    for (int jump = 8; jump > 0; jump /= 2)
        if (2 * value > grid.table[at + jump - 1] + grid.table[at + jump]) at += jump;
    return grid.table[at];
}

// Replaces WIDTH magnitudes from `first` on with the nearest point.
template <int WIDTH>
DEVICE void nearest_point(const Grid& grid, float (&sizes)[SIGN_RUN], int first,
                          const float (&cost)[SIGN_RUN]) {
    float least = infinity();
    int best = 0;
#pragma unroll 2
    for (int point = 0; point < grid.entries; point++) {
        float loss = 0;
#pragma unroll
        for (int axis = 0; axis < WIDTH; axis++) {
            float miss = sizes[first + axis] - grid.table[point * WIDTH + axis];
            loss = fmaf(cost[first + axis] * miss, miss, loss);
        }
        if (loss < least) least = loss, best = point;
    }
#pragma unroll
    for (int axis = 0; axis < WIDTH; axis++) sizes[first + axis] = grid.table[best * WIDTH + axis];
}

// Replaces a run of values with their levels.
DEVICE void nearest_run(const Grid& grid, Column values, int first, const float* costs) {
    float sizes[SIGN_RUN], cost[SIGN_RUN], least = infinity();
    u32 negative = 0, parity = 0, cheapest = 0;
#pragma unroll
    for (int axis = 0; axis < SIGN_RUN; axis++) {
        float value = values[first + axis];
        sizes[axis] = fabsf(value), cost[axis] = costs[first + axis];
        negative |= u32(value < 0) << axis, parity ^= value < 0;
        if (cost[axis] * sizes[axis] < least) least = cost[axis] * sizes[axis], cheapest = axis;
    }
    u32 flipped = (grid.has_even_signs & parity) << cheapest;
#pragma unroll
    for (int axis = 0; axis < SIGN_RUN; axis++)
        sizes[axis] = flipped >> axis & 1 ? -sizes[axis] : sizes[axis];
    if (grid.width == SIGN_RUN) {
        nearest_point<SIGN_RUN>(grid, sizes, 0, cost);
    } else {
        nearest_point<SIGN_RUN / 2>(grid, sizes, 0, cost);
        nearest_point<SIGN_RUN / 2>(grid, sizes, SIGN_RUN / 2, cost);
    }
#pragma unroll
    for (int axis = 0; axis < SIGN_RUN; axis++)
        values[first + axis] = (negative ^ flipped) >> axis & 1 ? -sizes[axis] : sizes[axis];
}

// Fills `levels`, and returns the loss. `errors` is scratch.
DEVICE float round_group(const Grid& grid, const float* targets, const Feedback& feedback, Scale scale,
                         Column levels, Column errors) {
    float gain = reciprocal(scale.step), loss = 0;
    auto wanted_after = [&](int index, int rounded) {
        float wanted = targets[index];
        for (int earlier = rounded; earlier < grid.group; earlier++)
            wanted += errors[earlier] * feedback.carry[earlier][index];
        return wanted;
    };
#pragma unroll 1
    for (int index = grid.group - 1; index >= 0; index--) {
        float wanted = wanted_after(index, index + 1);
        if (grid.width == 1) {
            levels[index] = nearest_level(grid, (wanted + scale.offset) * gain);
        } else if (index % SIGN_RUN == SIGN_RUN - 1) {
            int first = index + 1 - SIGN_RUN;
#pragma unroll 1
            for (int own = first; own <= index; own++) levels[own] = wanted_after(own, index + 1) * gain;
            nearest_run(grid, levels, first, feedback.cost);
        }
        float value = levels[index] * scale.step - scale.offset;
        errors[index] = targets[index] - value;
        loss += feedback.cost[index] * (wanted - value) * (wanted - value);
    }
    return loss;
}
