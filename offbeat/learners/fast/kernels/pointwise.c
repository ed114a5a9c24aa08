// A list of small elementwise steps in one call. Each has just one right result, and so torch's.

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

// In the order of OPERATIONS in pointwise.py.
#define OPERATIONS(X)                           \
    X(COPY, a)                                  \
    X(NEG, -a)                                  \
    X(ABS, __builtin_fabsf(a))                  \
    X(ADD, a + b)                               \
    X(SUB, a - b)                               \
    X(MUL, a * b)                               \
    X(DIV, a / b)                               \
    X(MINIMUM, a < b || a != a ? a : b)         \
    X(GT, a > b)                                \
    X(GE, a >= b)                               \
    X(LT, a < b)                                \
    X(LE, a <= b)                               \
    X(EQ, a == b)                               \
    X(LOGICAL_AND, a != 0 && b != 0)            \
    X(WHERE, a != 0 ? b : c)                    \
    X(CLAMP, (a < b ? b : a) > c ? c : a < b ? b : a)

#define NAME(name, value) name,
enum { OPERATIONS(NAME) };
enum { AXES = 4, OPERANDS = 4 };

typedef int64_t Size;

typedef struct {
    char *data;
    Size is_flag, strides[AXES];  // in bytes
} Operand;

// pointwise.py writes these as a flat table of 64-bit numbers.
typedef struct {
    Size operation, shape[AXES];
    Operand operands[OPERANDS];  // the result first
} Step;

INLINE float apply(int operation, float a, float b, float c) {
#define VALUE(name, value) case name: return value;
    switch (operation) { OPERATIONS(VALUE) }
    __builtin_unreachable();
}

INLINE void sweep(int operation, int has_flags, Step step) {
    for (Size i = 0; i < step.shape[0]; i++)
        for (Size j = 0; j < step.shape[1]; j++)
            for (Size k = 0; k < step.shape[2]; k++)
                for (Size l = 0; l < step.shape[3]; l++) {
                    char *places[OPERANDS];
                    float values[OPERANDS];
                    _Pragma("GCC unroll 4") for (int n = 0; n < OPERANDS; n++) {
                        Operand each = step.operands[n];
                        places[n] = each.data + i * each.strides[0] + j * each.strides[1] + k * each.strides[2] +
                                    l * each.strides[3];
                        values[n] = has_flags && each.is_flag ? *places[n] != 0 : *(float *)places[n];
                    }
                    float result = apply(operation, values[1], values[2], values[3]);
                    if (has_flags && step.operands[0].is_flag) *places[0] = result != 0;
                    else *(float *)places[0] = result;
                }
}

void pointwise(const Step *steps, int count) {
    for (const Step *step = steps; step < steps + count; step++) {
        int has_flags = 0;
        for (int n = 0; n < OPERANDS; n++) has_flags |= step->operands[n].is_flag;
#define SWEEP(name, value) case name: has_flags ? sweep(name, 1, *step) : sweep(name, 0, *step); break;
        switch (step->operation) { OPERATIONS(SWEEP) }
    }
}
