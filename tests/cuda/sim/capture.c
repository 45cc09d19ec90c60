/* Stream capture, the calls that it forbids, and the graphs that it makes. */
#include "sim.h"

enum { GLOBAL, THREAD_LOCAL, RELAXED };
enum { NONE, ACTIVE, INVALIDATED };
enum { AUTO_FREE_ON_LAUNCH = 1 };

/* A capture that has ended well is its own graph. The nodes are in the order of their capture. */
struct Capture {
    uint64_t id;
    int mode, status, destroyed;
    pthread_t thread;
    Stream *origin;
    Op **nodes;
    size_t count;
    Capture *next;
};
typedef struct { Capture *graph; int auto_free, destroyed; Op *last_launch; } Executable;

static Capture *under_way;
static __thread int thread_mode = GLOBAL;

#define EACH_CAPTURE(c) for (Capture *c = under_way; c; c = c->next)

static int invalidate(Capture *c, int code) {
    if (c->status == ACTIVE) c->status = INVALIDATED;
    return code;
}

/* ---- What a capture forbids ---- */

/* For a call that is not captured, and that a replay would therefore miss. */
int check_unsafe_call(void) {
    int code = 0;
    EACH_CAPTURE(c) {
        int own = pthread_equal(c->thread, pthread_self());
        if (own ? thread_mode != RELAXED && c->mode != RELAXED : thread_mode == GLOBAL && c->mode == GLOBAL)
            code = invalidate(c, CAPTURE_UNSUPPORTED);
    }
    return code;
}

/* For a wait on every stream of the context, which no mode allows. */
int check_context_wait(void) {
    int code = 0;
    EACH_CAPTURE(c) if (c->origin->context == current) code = invalidate(c, CAPTURE_UNSUPPORTED);
    return code ? code : check_unsafe_call();
}

/* Whether `s` is the legacy stream and would have to wait for a capturing stream. */
static int depends_on_capture(Stream *s, int spoil) {
    int found = 0;
    for (Stream *other = s->context->streams; other && s == s->context->legacy; other = other->next)
        if (other->blocking && other->capture) found = spoil ? invalidate(other->capture, 1) : 1;
    return found;
}

/* For nearly any call that names `s`, even one that only asks about it. */
int check_legacy(Stream *s) { return depends_on_capture(s, 1) ? CAPTURE_IMPLICIT : 0; }

/* For a call on `s` that cannot be captured. */
int check_not_capturing(Stream *s) { return s->capture ? invalidate(s->capture, CAPTURE_UNSUPPORTED) : check_legacy(s); }

/* For queueing work on `s`. */
int check_stream_use(Stream *s) {
    TRY(check_legacy(s));
    return s->capture && s->capture->status == INVALIDATED ? CAPTURE_INVALIDATED : 0;
}

/* For the host waiting on `s`, or asking whether it would have to. */
int check_stream_wait(Stream *s) {
    TRY(check_not_capturing(s));
    return check_unsafe_call();
}

/* The same for an event. */
int check_event_wait(Event *e) {
    if (!e->capture) return check_unsafe_call();
    return e->capture->status != ACTIVE ? INVALID_VALUE : invalidate(e->capture, CAPTURED_EVENT);
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = thread_mode;
    if ((unsigned)*mode > RELAXED) return INVALID_VALUE;
    return thread_mode = *mode, *mode = before, 0;
}

/* ---- Capturing ---- */

Op *add_node(Stream *s, Op fields) {
    Capture *c = s->capture;
    Op *node = malloc(sizeof *node);
    *node = fields, node->replayed = 1;
    follow(node, s->last_node);
    c->nodes = realloc(c->nodes, (c->count + 1) * sizeof node);
    return c->nodes[c->count++] = s->last_node = node;
}

/* A node that waits for whatever its event holds when the graph is launched. */
static void run_external_wait(Op *op) {}

/* A wait for which the stream is capturing, or the event was captured, or both. */
int wait_in_capture(Stream *s, Event *e, int external) {
    if (external) return s->capture ? add_node(s, (Op){run_external_wait, .host = e}), 0 : ILLEGAL_STATE;
    if (!e->capture) return e->op ? invalidate(s->capture, CAPTURE_ISOLATION) : 0;
    if (e->capture->status != ACTIVE) return s->capture ? invalidate(s->capture, INVALID_VALUE) : INVALID_VALUE;
    if (s == s->context->legacy) return invalidate(e->capture, CAPTURE_IMPLICIT);
    if (s->capture && s->capture != e->capture) return invalidate(s->capture, invalidate(e->capture, CAPTURE_MERGE));
    s->capture = e->capture;
    return follow(add_node(s, (Op){}), e->op), 0;
}

int cuStreamBeginCapture_v2(void *stream, int mode) {
    static uint64_t ids;
    ON_STREAM(stream);
    if ((unsigned)mode > RELAXED) return INVALID_VALUE;
    TRY(check_legacy(s));
    if (s == current->legacy) return CAPTURE_UNSUPPORTED;
    if (s->capture) return ILLEGAL_STATE;
    Capture *c = malloc(sizeof *c);
    *c = (Capture){++ids, mode, ACTIVE, .thread = pthread_self(), .origin = s, .next = under_way};
    return s->capture = under_way = c, 0;
}

/* Whether the stream that began the capture has come to wait for all of its work. */
static int is_joined(Capture *c) {
    if (c->origin->last_node) c->origin->last_node->visit = 1;
    for (size_t i = c->count; i--;) {
        Op *node = c->nodes[i];
        if (node->run && !node->visit) return 0;
        for (int j = 0; j < node->needs; j++) node->after[j]->visit |= node->visit;
    }
    return 1;
}

static void stop(Capture *c) {
    for (Context *context = contexts; context < contexts + DEVICES; context++)
        for (Stream *s = context->streams; s; s = s->next)
            if (s->capture == c) s->capture = NULL, s->last_node = NULL;
    Capture **link = &under_way;
    while (*link != c) link = &(*link)->next;
    *link = c->next, c->status = NONE;
}

/* For a stream that is being destroyed. */
void abandon_capture(Stream *s) {
    if (s->capture && s->capture->origin == s) stop(s->capture);
    s->capture = NULL;
}

int cuStreamEndCapture(void *stream, Capture **graph) {
    ON_STREAM(stream);
    Capture *c = s->capture;
    *graph = NULL;
    if (!c) return ILLEGAL_STATE;
    if (c->origin != s) return invalidate(c, CAPTURE_UNMATCHED);
    int code = c->mode != RELAXED && !pthread_equal(c->thread, pthread_self()) ? CAPTURE_WRONG_THREAD
             : c->status == INVALIDATED                                        ? CAPTURE_INVALIDATED
             : !is_joined(c)                                                   ? CAPTURE_UNJOINED : 0;
    stop(c);
    if (!code) *graph = c, live_objects++;
    return code;
}

/* The nodes have no handles here, so the dependencies are always given as none. */
int cuStreamGetCaptureInfo_v2(void *stream, int *status, uint64_t *id, Capture **graph, void **nodes, size_t *count) {
    ABOUT_STREAM(stream);
    if (depends_on_capture(s, 0)) return CAPTURE_IMPLICIT;
    *status = s->capture ? s->capture->status : NONE;
    if (*status != ACTIVE) return 0;
    if (id) *id = s->capture->id;
    if (graph) *graph = s->capture;
    if (nodes) *nodes = NULL;
    if (count) *count = 0;
    return 0;
}

int cuStreamGetCaptureInfo(void *stream, int *status, uint64_t *id) {
    return cuStreamGetCaptureInfo_v2(stream, status, id, NULL, NULL, NULL);
}

int cuStreamIsCapturing(void *stream, int *status) { return cuStreamGetCaptureInfo(stream, status, NULL); }

/* ---- Graphs ---- */

#define LIVE_GRAPH(g) DEMAND(g && !g->destroyed, "the graph is null or destroyed", INVALID_VALUE)

int cuGraphInstantiateWithFlags(Executable **out, Capture *graph, unsigned long long flags) {
    IN_CONTEXT;
    LIVE_GRAPH(graph);
    *out = malloc(sizeof **out);
    return **out = (Executable){graph, flags & AUTO_FREE_ON_LAUNCH}, live_objects++, 0;
}

int cuGraphDestroy(Capture *graph) { LOCKED; LIVE_GRAPH(graph); return graph->destroyed = 1, live_objects--, 0; }

int cuGraphExecDestroy(Executable *x) {
    LOCKED;
    LIVE_GRAPH(x);
    TRY(check_unsafe_call());
    return x->destroyed = 1, live_objects--, 0;
}

/* Queues a copy of each node, in no more order than was captured. Launches of one graph do not overlap. */
int cuGraphLaunch(Executable *x, void *stream) {
    QUEUE_ON(stream);
    LIVE_GRAPH(x);
    TRY(check_not_capturing(s));
    Op **nodes = x->graph->nodes, **end = nodes + x->graph->count;
    for (Op **node = nodes; node < end; node++) {
        if (!may_replay_allocation(*node, x->auto_free)) return INVALID_VALUE;
        if ((*node)->run == run_external_wait) LIVE_EVENT(((Event *)(*node)->host));
    }
    Op *first = queue(s, (Op){});
    follow(first, x->last_launch);
    for (Op **node = nodes; node < end; node++) {
        Op *op = (*node)->replay = new_op(**node);
        op->after = NULL, op->needs = op->visit = 0;
        follow(op, first), replay_allocation(op);
        for (int i = 0; i < (*node)->needs; i++) follow(op, (*node)->after[i]->replay);
        Event *e = op->host;
        if (op->run == run_external_wait && !e->capture) follow(op, e->op);
    }
    x->last_launch = queue(s, (Op){});
    for (Op **node = nodes; node < end; node++) follow(x->last_launch, (*node)->replay);
    return 0;
}
