/* Modules and launches. No PTX runs here: these stand in for src/cuda/gather.ptx and ../kernels.ptx. */
#include "sim.h"

#define SPIN_MICROSECONDS 150000
enum { MAX_RANK = 64, STARTED = 1, GAVE_UP = 2 };

/* ---- The library's copies ---- */

typedef struct {
    uint64_t rank;
    union {
        struct { int64_t extent, from; } plain[MAX_RANK];
        struct { int64_t extent, from, to; } tiled[MAX_RANK];
    };
} Axes;

static void copy_unit(Op *op, Address to, Address from) {
    if (from % op->value || to % op->value) fault("a strided copy", "misaligned access", 0);
    memcpy(reach(op, to, op->value), reach(op, from, op->value), op->value);
}

static void run_gather(Op *op) {
    Axes *axes = op->host;
    for (size_t index = 0; index < op->len; index++) {
        Address from = op->from;
        for (size_t axis = 0, rest = index; axis < axes->rank; rest /= axes->plain[axis++].extent)
            from += rest % axes->plain[axis].extent * axes->plain[axis].from;
        copy_unit(op, op->to + index * op->value, from);
    }
    if (!op->replayed) free(axes);
}

static void run_transpose(Op *op) {
    Axes *axes = op->host;
    size_t side = op->value <= 4 ? 64 : 32;
    for (size_t tile = 0; tile < op->len; tile++) {
        Address from = op->from, to = op->to;
        size_t rest = tile, left[2] = {};
        for (size_t axis = 0; axis < axes->rank; axis++) {
            size_t step = axis < 2 ? side : 1, extent = axes->tiled[axis].extent, steps = (extent + step - 1) / step;
            size_t at = rest % steps * step;
            from += at * axes->tiled[axis].from, to += at * axes->tiled[axis].to, rest /= steps;
            if (axis < 2) left[axis] = extent - at < side ? extent - at : side;
        }
        if (rest) fault("dlbridge_transpose", "more tiles than the axes hold", 0);
        for (size_t w = 0; w < left[0]; w++)
            for (size_t r = 0; r < left[1]; r++)
                copy_unit(op, to + w * axes->tiled[0].to + r * axes->tiled[1].to,
                          from + w * axes->tiled[0].from + r * axes->tiled[1].from);
    }
    if (!op->replayed) free(axes);
}

/* ---- The tests' kernels ---- */

static void run_spin(Op *op) {}

static void run_increment(Op *op) {
    float *values = (float *)reach(op, op->to, op->len * sizeof(float));
    for (size_t i = 0; i < op->len; i++) values[i]++;
}

static _Atomic uint32_t *flag(Op *op, Address at) { return (_Atomic uint32_t *)reach(op, at, sizeof(uint32_t)); }

/* A kernel waits for the flag at `from`. If it has a peer, its own flag is at `to`. */
static int flag_is_set(Op *op) {
    if (op->to) *flag(op, op->to) = STARTED;
    return *flag(op, op->from) != 0;
}

static void run_wait_for_flag(Op *op) { if (op->gave_up) *flag(op, op->from) = GAVE_UP; }
static void run_rendezvous(Op *op) { if (op->gave_up) *flag(op, op->to) = GAVE_UP; }

/* ---- The driver's calls ---- */

/* Both wait for the device, as a real driver's do. Loading is nevertheless allowed during any capture. */
int cuModuleLoadData(void **module, const void *image) { IN_CONTEXT; return finish_context(), *module = current, 0; }
int cuModuleUnload(void *module) { IN_CONTEXT; TRY(check_unsafe_call()); return finish_context(), 0; }

int cuModuleGetFunction(void **function, void *module, const char *name) {
    IN_CONTEXT;
    *function = !strcmp(name, "dlbridge_gather")    ? run_gather
              : !strcmp(name, "dlbridge_transpose") ? run_transpose
              : !strcmp(name, "spin")               ? run_spin
              : !strcmp(name, "increment")          ? run_increment
              : !strcmp(name, "wait_for_flag")      ? run_wait_for_flag
              : !strcmp(name, "rendezvous")         ? run_rendezvous : NULL;
    return *function ? 0 : NOT_FOUND;
}

int cuLaunchKernel(void (*function)(Op *), unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, void *stream, uint64_t **arguments, void **extra) {
    QUEUE_ON(stream);
    DEMAND(gx && gy && gz && bx && bx <= 1024, "bad launch shape", INVALID_VALUE);
    Op op = {function};
    if (function == run_spin) op.duration = SPIN_MICROSECONDS;
    if (function == run_increment) op.to = *arguments[0], op.len = bx;
    if (function == run_wait_for_flag) op.may_end = flag_is_set, op.from = *arguments[0];
    if (function == run_rendezvous) op.may_end = flag_is_set, op.to = *arguments[0], op.from = *arguments[1];
    if (function == run_gather || function == run_transpose) {
        int tiled = function == run_transpose;
        op.from = *arguments[0], op.to = *arguments[1], op.len = *arguments[2], op.value = *arguments[4];
        DEMAND(*arguments[3] > tiled && *arguments[3] <= MAX_RANK, "bad rank", INVALID_VALUE);
        DEMAND(!tiled || (bx == 256 && gx <= op.len), "bad launch shape for tiles", INVALID_VALUE);
        Axes *axes = op.host = malloc(sizeof *axes);
        axes->rank = *arguments[3], memcpy(axes->tiled, arguments[5], tiled ? sizeof axes->tiled : sizeof axes->plain);
        calls[COPIES]++;
    }
    return queue(s, op), 0;
}
