/* Running programs: local steps, one client after another, so that its weights stay in the cache. */

#include "program.h"

/* A tensor, or a stack of them with one for each client or for each step. */
typedef struct {
    char *address;
    int64_t a_client, a_step; /* Bytes from one to the next. */
    const char *start;        /* Unless it is null: what a client's is set to before its first step. */
    int64_t a_start, bytes;
} Slot;

typedef struct {
    const Instruction *instructions;
    int64_t length, client, is_first;
} Step;

int run_steps(const Step *steps, int64_t count, const Slot *slots, int64_t slot_count) {
    FOR(s, count) {
        const Step step = steps[s];
        if (step.is_first) for (const Slot *slot = slots; slot < slots + slot_count; slot++) if (slot->start)
            memcpy(slot->address + step.client * slot->a_client, slot->start + step.client * slot->a_start, slot->bytes);
        for (const Instruction *i = step.instructions; i < step.instructions + step.length; i++) {
            float *at[OPERANDS];
            FOR(o, i->operands) {
                const Slot *slot = slots + i->operand[o].slot;
                at[o] = (float *)((uintptr_t)slot->address + step.client * slot->a_client + s * slot->a_step + i->operand[o].offset);
            }
            int fault = i->kernel(i, at);
            if (fault) return fault;
        }
    }
    return DONE;
}

/* One instruction, on operands at these addresses. */
int run_one(const Instruction *i, float **at) { return i->kernel(i, at); }

/* Fills `count` rows with uniform numbers from 0 up to 1. Each is a hash of its place and its row's random seed. */
KERNEL int fill_uniform(float *rows, const uint64_t *seeds, int64_t count, int64_t length) {
    typedef uint32_t words __attribute__((vector_size(4 * LANES)));
    words lanes;
    EACH(l, LANES) lanes[l] = l;
    FOR(row, count) for (int64_t i = 0; i < length; i += LANES) {
        words x = lanes + (uint32_t)i;
        EACH(half, 2) { /* The constants are those of Wellons's lowbias32. */
            x ^= (uint32_t)(seeds[row] >> 32 * half);
            x = (x ^ x >> 16) * 0x7feb352du, x = (x ^ x >> 15) * 0x846ca68bu, x ^= x >> 16;
        }
        store(rows + row * length + i, 1, length - i, __builtin_convertvector((mask)(x >> 8), vector) * 0x1p-24f);
    }
    return DONE;
}

/* Adds so many numbers, as whole multiples of 2^exponent, to `digits`. With `keeps_rest`, what that leaves stays in them. */
KERNEL int add_digits(int64_t *restrict digits, float *restrict numbers, int64_t count, int64_t exponent, int64_t keeps_rest) {
    const float unit = __builtin_ldexpf(1, exponent), inverse = __builtin_ldexpf(1, -exponent);
    if (!keeps_rest) FOR(k, count) digits[k] += (int64_t)__builtin_rintf(numbers[k] * inverse);
    else FOR(k, count) {
        const float whole = __builtin_rintf(numbers[k] * inverse);
        digits[k] += (int64_t)whole, numbers[k] -= whole * unit;
    }
    return DONE;
}
