// Prepares rows for rounding. Each matrix has `count` *lines*, which hold its rows in the order of their
// steps, with the columns in the order of rounding. `rows` names the row of each line.
#include "scale_search.cuh"
#include "weights.cuh"

DEVICE i64 own_line(int count) { return i64(blockIdx.z) * count + blockIdx.x; }

KERNEL(load_lines, PLAIN, IN_PLACE Weights weights, const int* rows, const int* places, const float* gains,
       float* out) {
    wait_for_inputs();
    const u8* row = weights.row(blockIdx.z, rows[blockIdx.x]);
    places += i64(blockIdx.z) * weights.columns, out += own_line(weights.rows) * weights.columns;
    float scale = weights.scales[blockIdx.z], gain = gains[blockIdx.z];
    for (int group = threadIdx.x; GROUP * group < weights.columns; group += THREADS) {
        float values[GROUP];
        decode_group(weights, row, group, values);
#pragma unroll
        for (int at = 0; at < GROUP; at++)
            out[places[run_column(weights.format == MXFP4, group, at / 8) + at % 8]] =
                values[at] * scale * gain;
    }
}

// An F16 unit of which `largest` is at most `multiple`. A subnormal one may not fall short.
DEVICE float unit_for(float largest, float multiple) {
    float wanted = largest / multiple, unit = nearest_f16(wanted);
    return unit < 0.999f * wanted ? nearest_f16(unit + 6e-8f) : unit;
}

// A thread for each block of a row.
KERNEL(find_units, Shape{32}, IN_PLACE Grid grid, const float* lines, const int* rows, const int* places,
       Scale* units, int count, int columns) {
    wait_for_inputs();
    lines += own_line(count) * columns, places += i64(blockIdx.z) * columns;
    int blocks = columns / grid.block;
    for (int block = threadIdx.x; block < blocks; block += 32) {
        float size = 0, low = 0;
        for (int first = block * grid.block; first < (block + 1) * grid.block; first += grid.group) {
            Extent extent = extent_of(grid, lines + places[first] / grid.group * grid.group);
            size = fmaxf(size, fabsf(extent.size)), low = fmaxf(low, fabsf(extent.low));
        }
        units[(i64(blockIdx.z) * count + rows[blockIdx.x]) * blocks + block] = {
            unit_for(size, grid.step_reach), grid.size == RANGE ? unit_for(low, grid.offset_reach) : 0};
    }
}

// A drift has a row for each input.
KERNEL(load_drift, ELEMENTWISE, IN_PLACE Each drift, const int* rows, const int* orders, const float* gains,
       float* out, int count, int columns) {
    wait_for_inputs();
    orders += i64(blockIdx.z) * columns, out += own_line(count) * columns;
    int row = rows[blockIdx.x];
    for_own_columns(columns, [&](int at) { out[at] = gains[blockIdx.z] * drift.row(orders[at])[row]; });
}

// Shrinks a line's moves until none is over the limit, and adds them unless one is not finite.
KERNEL(apply_moves, REDUCING, float* lines, const float* moves, const float* limits, int count, int columns) {
    wait_for_inputs();
    lines += own_line(count) * columns, moves += own_line(count) * columns;
    u32 bits = 0;
    for (int at = threadIdx.x; at < columns; at += THREADS) bits = max(bits, magnitude_bits(moves[at]));
    float largest = __uint_as_float(block_reduce(bits, Largest())), limit = limits[blockIdx.z];
    float share = largest <= limit ? 1 : limit / largest;
    for (int at = threadIdx.x; share > 0 && at < columns; at += THREADS) lines[at] += share * moves[at];
}

// Moves the lines from `first` on, to make up for the errors at the places from `done` on in their blocks.
// Errors are taken from shifted lines, so the shifts are kept. `neighbours` has each block's lines by place.
KERNEL(shift_lines, ELEMENTWISE, float* lines, float* shifts, const float* errors, const float* carries,
       const int* neighbours, const int* rows, int first, int done, int block, int columns) {
    wait_for_inputs();
    i64 line = first + blockIdx.x;
    carries += line * block, neighbours += rows[line] / block * block;
    for_own_columns(columns, [&](int column) {
        float shift = 0;
#pragma unroll 4
        for (int place = done; place < block; place++) {
            i64 at = i64(neighbours[place]) * columns + column;
            shift = fmaf(carries[place], errors[at] - shifts[at], shift);
        }
        shifts[line * columns + column] = shift;
        lines[line * columns + column] += shift;
    });
}
