// The solver's linear algebra, on many matrices at once: products, and Cholesky factors a *span* at a time.
#include "solver.cuh"

constexpr int TILE = 128, DEPTH = 16;

struct Tiles {
    // The padding spreads a column over the banks.
    float left[DEPTH][TILE + 4], right[DEPTH][TILE + 4];
};

// One of a thread's two fours of a tile. It is zero past the `count` lines of the operand.
DEVICE float4 fetch(const float* values, int pitch, bool is_along_depth, int first, int count, int depth,
                    int part) {
    int at = part * THREADS + threadIdx.x;
    int line = first + (is_along_depth ? at / 4 : at % 32 * 4);
    i64 offset =
        is_along_depth ? i64(line) * pitch + depth + at % 4 * 4 : i64(depth + at / 32) * pitch + line;
    return line < count ? read<float4>(values + offset) : float4{0, 0, 0, 0};
}

DEVICE void stage(float (&tile)[DEPTH][TILE + 4], bool is_along_depth, int part, float4 four) {
    int at = part * THREADS + threadIdx.x;
    if (!is_along_depth) return write(&tile[at / 32][at % 32 * 4], four);
    int depth = at % 4 * 4, line = at / 4;
    tile[depth][line] = four.x, tile[depth + 1][line] = four.y;
    tile[depth + 2][line] = four.z, tile[depth + 3][line] = four.w;
}

// A thread's eight lines: four from each half of the tile.
DEVICE void own_lines(const float* tile, int first, float (&out)[8]) {
    float4 low = read<float4>(tile + first), high = read<float4>(tile + first + TILE / 2);
    out[0] = low.x, out[1] = low.y, out[2] = low.z, out[3] = low.w;
    out[4] = high.x, out[5] = high.y, out[6] = high.z, out[7] = high.w;
}

// `out = sign * left right`, or with `turned` the same with the transpose of `right`. `columns` and `depth`
// are multiples of DEPTH. `out` may be `left` if it is one tile wide: a block reads its rows before it
// writes.
KERNEL(multiply_each, (Shape{THREADS, sizeof(Tiles), TILE, 0, 2}), IN_PLACE Each out, IN_PLACE Each left,
       IN_PLACE Each right, int rows, int columns, int depth, int turned, float sign, int adds,
       int is_lower) {
    wait_for_inputs();
    Tiles& tiles = shared<Tiles>();
    int first_row = blockIdx.x * TILE, first_column = blockIdx.y * TILE;
    if (is_lower && first_column > first_row) return;
    const float *lefts = left.row(0), *rights = right.row(0);
    int own_row = threadIdx.x / 16 * 4, own_column = threadIdx.x % 16 * 4;
    float sums[8][8] = {};
#pragma unroll 1
    for (int done = 0; done < depth; done += DEPTH) {
        float4 of_left[2], of_right[2];
#pragma unroll
        for (int part = 0; part < 2; part++) {
            of_left[part] = fetch(lefts, left.pitch, true, first_row, rows, done, part);
            of_right[part] = fetch(rights, right.pitch, turned, first_column, columns, done, part);
        }
#pragma unroll
        for (int part = 0; part < 2; part++) {
            stage(tiles.left, true, part, of_left[part]);
            stage(tiles.right, turned, part, of_right[part]);
        }
        __syncthreads();
#pragma unroll 2
        for (int at = 0; at < DEPTH; at++) {
            float of_rows[8], of_columns[8];
            own_lines(tiles.left[at], own_row, of_rows);
            own_lines(tiles.right[at], own_column, of_columns);
#pragma unroll
            for (int pair = 0; pair < 64; pair++)
                sums[pair / 8][pair % 8] =
                    fmaf(of_rows[pair / 8], of_columns[pair % 8], sums[pair / 8][pair % 8]);
        }
        __syncthreads();
    }
    float* outs = out.row(0);
#pragma unroll
    for (int four = 0; four < 16; four++) {
        int line = four / 2, half = four % 2;
        int row = first_row + own_row + line / 4 * (TILE / 2) + line % 4;
        int column = first_column + own_column + half * (TILE / 2);
        if (row >= rows || column >= columns) continue;
        float* to = outs + i64(row) * out.pitch + column;
        float4 old = adds ? read<float4>(to) : float4{0, 0, 0, 0};
        write(to, float4{fmaf(sign, sums[line][4 * half], old.x), fmaf(sign, sums[line][4 * half + 1], old.y),
                         fmaf(sign, sums[line][4 * half + 2], old.z),
                         fmaf(sign, sums[line][4 * half + 3], old.w)});
    }
}

KERNEL(take_diagonals, ELEMENTWISE, IN_PLACE Each squares, float* out, int size) {
    wait_for_inputs();
    for_own_columns(size, [&](int at) { out[i64(blockIdx.z) * size + at] = squares.row(at)[at]; });
}

// A whole symmetric matrix, from the upper triangles of `gram` and of any `addend`.
KERNEL(order_and_damp, ELEMENTWISE, const float* gram, const float* addend, const int* order,
       const float* diagonal, float* out, int size, float gain) {
    wait_for_inputs();
    int row = blockIdx.x, own = order[row];
    for_own_columns(size, [&](int column) {
        i64 at = i64(min(own, order[column])) * size + max(own, order[column]);
        out[i64(row) * size + column] =
            row == column ? diagonal[row] : gain * (gram[at] + (addend ? addend[at] : 0));
    });
}

// A block on the diagonal, with a thread for each row.
template <int SIZE> struct Corner {
    float entries[SIZE][SIZE + 1], diagonal[SIZE];

    DEVICE void load(const Each& matrix, int first, int size) {
        for (int row = 0; row < size; row++)
            if (int(threadIdx.x) <= row)
                entries[row][threadIdx.x] = matrix.row(first + row)[first + threadIdx.x];
        __syncthreads();
    }

    // Replaces the lower triangle with its factor. If it has none, the diagonal gets a NaN or a zero.
    DEVICE void factor(int size) {
        int row = threadIdx.x;
#pragma unroll 1
        for (int column = 0; column < size; column++) {
            bool is_below = row >= column && row < size;
            float rest = is_below ? entries[row][column] : 0;
            if (is_below) {
#pragma unroll 4
                for (int at = 0; at < column; at++) rest = fmaf(-entries[row][at], entries[column][at], rest);
            }
            if (row == column) diagonal[column] = sqrtf(rest);
            __syncthreads();
            if (is_below) entries[row][column] = row == column ? diagonal[column] : rest / diagonal[column];
            __syncthreads();
        }
    }
};

// Factors the corner from `first` on, and writes its inverse, with which solving is a product.
KERNEL(factor_corner, (Shape{SPAN, sizeof(Corner<SPAN>)}), IN_PLACE Each matrix, IN_PLACE Each inverses,
       int first, int size) {
    wait_for_inputs();
    Corner<SPAN>& corner = shared<Corner<SPAN>>();
    corner.load(matrix, first, size);
    corner.factor(size);
    // A thread finds one column of the inverse. It keeps it to the right of the diagonal in its own row,
    // where no other thread reads.
    int column = threadIdx.x;
    if (column >= size) return;
    float* solved = corner.entries[column] + 1;
#pragma unroll 1
    for (int row = 0; row < size; row++) {
        if (row >= column) {
            float rest = row == column;
#pragma unroll 4
            for (int at = column; at < row; at++) rest = fmaf(-corner.entries[row][at], solved[at], rest);
            solved[row] = rest / corner.diagonal[row];
            matrix.row(first + row)[first + column] = corner.entries[row][column];
        }
        inverses.row(first + row)[column] = row >= column ? solved[row] : 0;
    }
}

// A block for each group. The matrix is a factor, or else the group's own corner is factored.
KERNEL(group_feedback, (Shape{MAX_GROUP, sizeof(Corner<MAX_GROUP>)}), IN_PLACE Each matrix, IN_PLACE Each out,
       int group, int is_factor) {
    wait_for_inputs();
    Corner<MAX_GROUP>& corner = shared<Corner<MAX_GROUP>>();
    corner.load(matrix, blockIdx.x * group, group);
    if (!is_factor) corner.factor(group);
    Feedback& feedback = *reinterpret_cast<Feedback*>(out.row(blockIdx.x));
    int column = threadIdx.x;
    if (column >= group) return;
    float diagonal = corner.entries[column][column];
    feedback.cost[column] = diagonal * diagonal;
    for (int row = column + 1; row < group; row++)
        feedback.carry[row][column] = corner.entries[row][column] / diagonal;
}
