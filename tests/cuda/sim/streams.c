/* Streams and events. Their memory is never reused, so a use of a destroyed one is always caught. */
#include "sim.h"

enum { PER_THREAD = 2, NON_BLOCKING = 1, WAIT_EXTERNAL = 1 };

static pthread_key_t thread_exit;
static __thread Stream *per_thread[DEVICES];

/* Driver 580 spins for ever in the exit of a thread whose own stream has allocated from or freed to
 * a pool and still has work pending. Even otherwise, CUDA does not say that a thread can end first. */
static void finish_thread(void *unused) {
    LOCKED;
    for (int device = 0; device < DEVICES; device++) {
        Stream *s = per_thread[device];
        if (!s) continue;
        current = s->context, catch_up();
        if (s->used_pool && !has_passed(s->last))
            fault("a thread's exit", "its per-thread stream has used the memory pool and is still busy", 0);
        if (eager) wait_for(s->last);
    }
}

__attribute__((constructor)) static void start(void) { pthread_key_create(&thread_exit, finish_thread); }

static Stream *new_stream(int blocking) {
    Stream *s = malloc(sizeof *s);
    *s = (Stream){current, blocking, .next = current->streams};
    return current->streams = s;
}

Stream *resolve(void *handle) {
    if ((uintptr_t)handle > PER_THREAD) return handle;
    Stream **slot = (uintptr_t)handle == PER_THREAD ? &per_thread[current - contexts] : &current->legacy;
    if (!*slot) *slot = new_stream(1);
    if ((uintptr_t)handle == PER_THREAD) pthread_setspecific(thread_exit, *slot);
    return *slot;
}

/* A test may ask this of a destroyed stream. The default streams are those of the current context. */
long sim_stream_waits(void *stream) { LOCKED; return resolve(stream)->waits; }

int cuStreamCreate(Stream **out, unsigned flags) { IN_CONTEXT; return *out = new_stream(!(flags & NON_BLOCKING)), 0; }
int cuStreamCreateWithPriority(Stream **out, unsigned flags, int priority) { return cuStreamCreate(out, flags); }

int cuStreamGetCtx(void *stream, Context **out) {
    ABOUT_STREAM(stream);
    TRY(check_legacy(s));
    return *out = s->context, 0;
}

int cuStreamGetFlags(void *stream, unsigned *out) {
    ABOUT_STREAM(stream);
    TRY(check_not_capturing(s));
    return *out = s->blocking ? 0 : NON_BLOCKING, 0;
}

int cuStreamDestroy_v2(void *stream) {
    ON_STREAM(stream);
    DEMAND((uintptr_t)stream > PER_THREAD, "a default stream cannot be destroyed", INVALID_HANDLE);
    return abandon_capture(s), s->destroyed = 1, 0;
}

int cuStreamSynchronize(void *stream) {
    ON_STREAM(stream);
    TRY(check_stream_wait(s));
    return wait_for(queue(s, (Op){})), 0;
}

int cuStreamQuery(void *stream) {
    ON_STREAM(stream);
    TRY(check_stream_wait(s));
    return has_passed(s->last) ? 0 : NOT_READY;
}

/* The event may be of another context. */
int cuStreamWaitEvent(void *stream, Event *e, unsigned flags) {
    QUEUE_ON(stream);
    LIVE_EVENT(e);
    calls[STREAM_WAITS]++, s->waits++;
    if (s->capture || e->capture) return wait_in_capture(s, e, flags & WAIT_EXTERNAL);
    if (flags & WAIT_EXTERNAL) return ILLEGAL_STATE;
    return follow(queue(s, (Op){}), e->op), 0;
}

int cuEventCreate(Event **out, unsigned flags) {
    IN_CONTEXT;
    return *out = calloc(1, sizeof **out), (*out)->context = current, live_objects++, 0;
}

int cuEventDestroy_v2(Event *e) { IN_CONTEXT; OWN_EVENT(e); return e->destroyed = 1, live_objects--, 0; }

int cuEventRecord(Event *e, void *stream) {
    QUEUE_ON(stream);
    OWN_EVENT(e);
    return calls[RECORDS]++, e->op = queue(s, (Op){}), e->capture = s->capture, 0;
}

int cuEventQuery(Event *e) {
    IN_CONTEXT;
    OWN_EVENT(e);
    TRY(check_event_wait(e));
    return has_passed(e->op) ? 0 : NOT_READY;
}

int cuEventSynchronize(Event *e) {
    IN_CONTEXT;
    OWN_EVENT(e);
    TRY(check_event_wait(e));
    return wait_for(e->op), 0;
}
