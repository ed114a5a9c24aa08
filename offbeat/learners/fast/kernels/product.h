// One matrix product on one core, with the bias, the ReLU or its mask applied as it is stored.
// Each element's terms are summed in one fixed order, however the work is cut up.

#include <stdint.h>
#include <string.h>
#include <xmmintrin.h>

// A tile of results fills the registers that the operands leave free.
#ifdef __AVX512F__
enum { LANES = 16, VECTORS = 4 };
#else
enum { LANES = 8, VECTORS = 2 };
#endif
enum { TILE_ROWS = 6, PANEL = LANES * VECTORS, CACHE_LINE = 16 };
enum { BLOCK = 256 };  // rows of a batch, or terms of a sum, that are taken at a time

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

typedef int64_t Size;
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));

typedef struct {
    float *data;
    Size row, column;  // strides
} Matrix;

typedef struct {
    int accumulates, rectifies;
    const float *bias;
    Matrix gate;  // if it has data, results are zero wherever it is not positive
} Finish;

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Matrix transposed(Matrix m) { return (Matrix){m.data, m.column, m.row}; }
INLINE float *at(Matrix m, Size row, Size column) { return m.data + row * m.row + column * m.column; }
INLINE Matrix from(Matrix m, Size row, Size column) { return (Matrix){at(m, row, column), m.row, m.column}; }
INLINE Vector zero_where(Mask mask, Vector v) { return (Vector)((Mask)v & ~mask); }

INLINE Vector load(const float *source, Size count) {
    Vector v = {0};
    if (count >= LANES) memcpy(&v, source, sizeof v);
    else for (int j = 0; j < count; j++) v[j] = source[j];
    return v;
}

INLINE void store(float *target, Vector v, Size count) {
    if (count >= LANES) memcpy(target, &v, sizeof v);
    else for (int j = 0; j < count; j++) target[j] = v[j];
}

// Copy columns of `b` into rows of `padded` floats, which a tile then reads in one sweep.
static void pack(float *restrict panel, Size padded, Matrix b, Size depth, Size width) {
    Size done = 0;
    if (width < padded) memset(panel, 0, depth * padded * sizeof *panel);
    if (b.column == 1 && width == PANEL) {
        for (; done < depth; done++) memcpy(panel + done * PANEL, at(b, done, 0), 4 * PANEL);
    } else if (b.row == 1 && width % 4 == 0) {
        done = depth / 4 * 4;
        for (Size k0 = 0; k0 < done; k0 += 64)
            for (Size j = 0; j < width; j += 4)
                for (Size k = k0; k < least(done, k0 + 64); k += 4) {
                    __m128 four[4];
                    UNROLLED for (int i = 0; i < 4; i++) four[i] = _mm_loadu_ps(at(b, k, j + i));
                    _MM_TRANSPOSE4_PS(four[0], four[1], four[2], four[3]);
                    UNROLLED for (int i = 0; i < 4; i++) _mm_store_ps(panel + (k + i) * padded + j, four[i]);
                }
    }
    for (Size k = done; k < depth; k++)
        for (Size j = 0; j < width; j++) panel[k * padded + j] = *at(b, k, j);
}

INLINE void tiles(int vectors, Matrix a, const Vector *panel, Matrix c, Size rows, Size depth, Size width,
                  Finish finish) {
    Vector bias[VECTORS] = {0};
    for (int j = 0; finish.bias && j < vectors; j++) bias[j] = load(finish.bias + j * LANES, width - j * LANES);
    for (Size top = 0; top < rows; top += TILE_ROWS) {
        Vector sums[TILE_ROWS][VECTORS];
        const float *left[TILE_ROWS];
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            left[i] = at(a, least(top + i, rows - 1), 0);  // spare rows repeat the last
            UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = bias[j];
        }
        UNROLLED for (Size i = top + TILE_ROWS; i < top + 2 * TILE_ROWS; i++)  // for the next tile
            UNROLLED for (int j = 0; j < vectors * LANES; j += CACHE_LINE) {
                __builtin_prefetch(at(c, i, j), 1, 2);
                if (finish.gate.data) __builtin_prefetch(at(finish.gate, i, j), 0, 2);
            }
        _Pragma("GCC unroll 4") for (Size k = 0; k < depth; k++)
            UNROLLED for (int i = 0; i < TILE_ROWS; i++)
                UNROLLED for (int j = 0; j < vectors; j++)
                    sums[i][j] += left[i][k * a.column] * panel[k * vectors + j];
        UNROLLED for (int i = 0; i < TILE_ROWS; i++)
            UNROLLED for (int j = 0; j < vectors; j++) {
                if (top + i >= rows) continue;
                Size count = width - j * LANES;
                float *target = c.data + (top + i) * c.row + j * LANES;
                Vector v = sums[i][j];
                if (finish.accumulates) v += load(target, count);
                if (finish.rectifies) v = zero_where(v < 0, v);  // a NaN stays, as in torch
                if (finish.gate.data) v = zero_where(load(at(finish.gate, top + i, j * LANES), count) <= 0, v);
                store(target, v, count);
            }
    }
}

// A value network has one output, which would fill one lane of a tile. These two fill them all.
static void dot_rows(Matrix a, const float *b, Matrix c, Size rows, Size depth, float bias) {
    for (Size top = 0; top < rows; top += TILE_ROWS) {
        Vector sums[TILE_ROWS] = {0};
        for (Size k = 0; k < depth; k += LANES)
            UNROLLED for (int i = 0; i < TILE_ROWS; i++)
                sums[i] += load(at(a, least(top + i, rows - 1), k), depth - k) * load(b + k, depth - k);
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            float sum = bias;
            for (int j = 0; j < LANES; j++) sum += sums[i][j];
            if (top + i < rows) *at(c, top + i, 0) = sum;
        }
    }
}

static void add_columns(Matrix a, Matrix b, float *c, Size rows, Size depth) {
    for (Size k = 0; k < depth; k++) {
        const float *column = at(a, 0, k), factor = *at(b, k, 0);
        UNROLLED for (Size i = 0; i < rows / LANES * LANES; i += LANES)
            store(c + i, load(c + i, LANES) + load(column + i, LANES) * factor, LANES);
        for (Size i = rows / LANES * LANES; i < rows; i++) c[i] = __builtin_fmaf(column[i], factor, c[i]);
    }
}

// c = finish(a @ b). The rows of `c`, of the gate and the bias are contiguous.
static void product(Matrix a, Matrix b, Matrix c, Size rows, Size depth, Size columns, Finish finish) {
    if (columns == 1 && !finish.rectifies && !finish.gate.data) {
        if (finish.bias && a.column == 1 && b.row == 1) {
            dot_rows(a, b.data, c, rows, depth, *finish.bias);
            return;
        }
        if (!finish.bias && a.row == 1 && c.row == 1) {
            if (!finish.accumulates) memset(c.data, 0, rows * sizeof(float));
            add_columns(a, b, c.data, rows, depth);
            return;
        }
    }
    Vector panel[BLOCK * VECTORS];
    for (Size j = 0, width; rows > 0 && j < columns; j += width) {
        int is_wide = columns - j >= PANEL;
        width = is_wide ? PANEL : least(LANES, columns - j);
        for (Size k = 0; k < depth; k += BLOCK) {
            Size deep = least(BLOCK, depth - k);
            Finish own = {.accumulates = finish.accumulates || k};
            if (finish.bias && !k) own.bias = finish.bias + j;
            if (k + deep == depth) own.rectifies = finish.rectifies;
            if (k + deep == depth && finish.gate.data) own.gate = from(finish.gate, 0, j);
            pack((float *)panel, is_wide ? PANEL : LANES, from(b, k, j), deep, width);
            if (is_wide) tiles(VECTORS, from(a, 0, k), panel, from(c, 0, j), rows, deep, PANEL, own);
            else tiles(1, from(a, 0, k), panel, from(c, 0, j), rows, deep, width, own);
        }
    }
}
