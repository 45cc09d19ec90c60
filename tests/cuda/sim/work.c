/* The graph of queued work, and when it runs. */
#include "sim.h"
#include <time.h>
#include <unistd.h>

#define TICK_MICROSECONDS 500
/* How long, in real time, another thread has to set the flag that a host wait is stuck behind. */
#define GRACE_SECONDS 2.0

static Op *newest; /* Of every context. Finished work leaves the list when it is next walked. */
static long now, visits, steps;

static Op *unfinished(Op **link) {
    while (*link && (*link)->done) *link = (*link)->older;
    return *link;
}
#define EACH_UNFINISHED(op) for (Op *op = unfinished(&newest); op; op = unfinished(&op->older))

Op *new_op(Op fields) {
    Op *op = malloc(sizeof *op);
    *op = fields, op->context = current, op->start = now, op->older = unfinished(&newest);
    return newest = op;
}

void follow(Op *op, Op *earlier) {
    if (!earlier || earlier->done) return;
    op->after = realloc(op->after, (op->needs + 1) * sizeof earlier);
    op->after[op->needs++] = earlier;
}

/* The legacy stream and the blocking streams wait for each other. */
Op *queue(Stream *s, Op fields) {
    if (s->capture) return add_node(s, fields);
    Op *op = new_op(fields);
    follow(op, s->last);
    if (s == current->legacy) {
        for (Stream *other = current->streams; other; other = other->next)
            if (other->blocking) follow(op, other->last);
    } else if (s->blocking && current->legacy) {
        follow(op, current->legacy->last);
    }
    return s->last = op;
}

static long end(Op *op) { return op->start + op->duration; }

/* Whether nothing holds `op` back any more. A kernel that waits on a flag starts here. */
static int can_end(Op *op) {
    for (; op->needs && op->after[op->needs - 1]->done; op->needs--)
        if (op->start < end(op->after[op->needs - 1])) op->start = end(op->after[op->needs - 1]);
    if (op->needs) return 0;
    if (!op->may_end) return !eager || end(op) <= now;
    steps += !op->started, op->started = 1, op->start = now;
    return op->gave_up || op->may_end(op);
}

static void run(Op *op) {
    if (op->run) op->run(op);
    op->done = 1, steps++, free(op->after);
}

/* Runs as much as it can of `goal` and of what that depends on, and marks it all with a new visit. */
static void attempt(Op *goal) {
    size_t depth = 0, room = 64;
    Op **stack = malloc(room * sizeof goal);
    visits++;
    for (Op *next = goal; next || depth;) {
        if (next && !next->done && next->visit != visits) {
            if (depth == room) stack = realloc(stack, (room *= 2) * sizeof goal);
            next->visit = visits, next->unvisited = next->needs, stack[depth++] = next;
        }
        if (!depth) break;
        Op *op = stack[depth - 1];
        next = op->unvisited ? op->after[--op->unvisited] : NULL;
        if (!next && (depth--, can_end(op))) run(op);
    }
    free(stack);
}

/* If eager, runs all that is due, the earliest first. */
void catch_up(void) {
    for (long before = -1; eager && before != steps;) {
        Op *first = NULL;
        before = steps;
        EACH_UNFINISHED(op) if (can_end(op) && (!first || end(op) <= end(first))) first = op;
        if (first) run(first);
    }
}

/* Runs all the work that no flag holds back, and moves an eager driver's clock on as far as that takes. */
static void run_all_that_can(void) {
    for (long before = -1; before != steps;) {
        before = steps;
        catch_up();
        Op *timed = NULL;
        EACH_UNFINISHED(op) {
            if (!eager) attempt(op);
            else if (!op->needs && !op->may_end && (!timed || end(op) < end(timed))) timed = op;
        }
        if (timed) now = end(timed), steps++;
    }
}

void sim_run_all_that_can(void) { LOCKED; run_all_that_can(); }

/* Makes the kernels that `goal` is stuck behind give up, as their time limit does on hardware. */
static void break_deadlock(Op *goal) {
    run_all_that_can(), attempt(goal);
    EACH_UNFINISHED(op) {
        if (op->visit != visits || !op->started) continue;
        fault("a host wait", "it is behind a kernel that never ends", 0);
        op->gave_up = 1;
    }
}

static double seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int is_behind_a_flag(Op *goal) {
    attempt(goal);
    EACH_UNFINISHED(op) if (op->visit == visits && op->started) return 1;
    return 0;
}

void wait_for(Op *goal) {
    calls[HOST_WAITS]++;
    for (double since = seconds(); goal; now += TICK_MICROSECONDS) {
        catch_up(), attempt(goal);
        /* The kernel that it is stuck behind may be waiting for a peer, which nobody else will start. */
        if (!goal->done) EACH_UNFINISHED(op) if (op->may_end && op->to) attempt(op);
        if (goal->done) return;
        if (!is_behind_a_flag(goal)) since = seconds();
        else if (seconds() - since > GRACE_SECONDS) break_deadlock(goal), since = seconds();
        if (goal->done) return;
        pthread_mutex_unlock(&lock), usleep(TICK_MICROSECONDS), pthread_mutex_lock(&lock);
    }
}

/* Waits for the work queued so far on every stream of the current context, destroyed ones included. */
void finish_context(void) {
    if (!eager) EACH_UNFINISHED(op) if (op->context == current) attempt(op);
    Op *all = new_op((Op){});
    for (Stream *s = current->streams; s; s = s->next) follow(all, s->last);
    wait_for(all);
}

/* An event with nothing to do before it has passed already. Asking never makes work run. */
int has_passed(Op *op) {
    if (!op || op->done) return 1;
    if (op->run || eager) return 0;
    while (op->needs && has_passed(op->after[op->needs - 1])) op->needs--;
    return op->done = !op->needs;
}
