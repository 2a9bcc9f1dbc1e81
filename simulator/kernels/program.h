/* A program is a list of calls to kernels. program.py writes these structures, as rows of 64-bit numbers. */

#include "vectors.h"

enum { AXES = 4, OPERANDS = 8, NUMBERS = 19 };
enum { DONE, NO_MEMORY, OUT_OF_RANGE };

typedef struct {
    int64_t slot, offset; /* It begins so many bytes into that slot. */
    int64_t stride[AXES];
} Operand;

typedef struct Instruction Instruction;
struct Instruction {
    int (*kernel)(const Instruction *, float **); /* It gets the address of each operand. The first is its result. */
    double alpha, beta, gamma;
    int64_t size[NUMBERS], operands;
    Operand operand[OPERANDS];
};
