/* A strict CUDA 12.0 driver over host memory, on which a missing wait gives a wrong value.
 *
 * Queued work forms a graph, and runs only when the host waits for something that depends on it.
 * Where the order is free, the newest work runs first. Device addresses cannot be read by the
 * host, and fresh and freed memory are poisoned.
 *
 * With SIM_EAGER set, it is the other extreme, and closer to most machines: there is one device,
 * work runs as early as it can, and a waiting thread lets the others go on. Its clock only moves
 * while a thread waits, so that a slow host seldom matters.
 *
 * What a real driver refuses under stream capture is refused here with the same code. What it may
 * let pass, crash on or hang on is a fault, which also fails the process when it exits: a call
 * without the right context current, a use after free, a double free, a use of a destroyed stream
 * or event, a host wait or a thread's exit that cannot end, and a call that CUDA 12.0 lacks.
 *
 *   driver.c    devices, contexts, faults and counters
 *   work.c      the graph of queued work, and when it runs
 *   streams.c   streams and events
 *   capture.c   stream capture, and the graphs that it makes
 *   memory.c    allocations and copies
 *   kernels.c   modules, and stand-ins for the kernels
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 2 };
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, INVALID_HANDLE = 400,
       ILLEGAL_STATE = 401, NOT_FOUND = 500, NOT_READY = 600, NOT_SUPPORTED = 801 };
enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED, CAPTURE_MERGE, CAPTURE_UNMATCHED, CAPTURE_UNJOINED,
       CAPTURE_ISOLATION, CAPTURE_IMPLICIT, CAPTURED_EVENT, CAPTURE_WRONG_THREAD };
#define DEVICE_BYTES (1ull << 30)

typedef uint64_t Address;
typedef struct Op Op;
typedef struct Stream Stream;
typedef struct Capture Capture;
typedef struct Context { int active; Stream *streams, *legacy; } Context;

/* A piece of queued work, or a node of a captured graph. With no `run`, it only marks a place. */
struct Op {
    void (*run)(Op *);
    int (*may_end)(Op *); /* Set for a kernel that waits on a flag. It is asked once the kernel has started. */
    Address to, from;
    size_t len;
    uint64_t value;
    void *host;
    long duration;
    int any_device; /* Whether it can reach the memory of other devices. */
    int replayed;   /* Whether it comes from a graph, which then owns `host`. */
    Context *context;
    Op **after, *older;
    int needs, started, gave_up, done;
    long start; /* The earliest that it can start, if the driver is eager. */
    long visit;
    int unvisited;
    Op *replay; /* For a node, the work that stands for it in the latest launch. */
};

struct Stream {
    Context *context;
    int blocking, destroyed, used_pool;
    long waits;
    Op *last;
    Capture *capture;
    Op *last_node;
    Stream *next;
};

/* If `capture` is set, the event was last recorded in it, and `op` is one of its nodes. */
typedef struct { Context *context; int destroyed; Op *op; Capture *capture; } Event;

enum { ALLOCATIONS, COPIES, HOST_WAITS, RECORDS, STREAM_WAITS };

#pragma GCC visibility push(hidden)

/* driver.c */
extern pthread_mutex_t lock;
extern Context contexts[DEVICES];
extern __thread Context *current;
extern __thread long calls[5];
extern long live_objects;
extern int eager;
int fault(const char *where, const char *what, int code);

/* work.c */
Op *new_op(Op fields);
void follow(Op *op, Op *earlier);
Op *queue(Stream *s, Op fields);
void catch_up(void);
int has_passed(Op *op);
void wait_for(Op *op);
void finish_context(void);

/* streams.c */
Stream *resolve(void *handle);

/* capture.c. The checks return 0 or a code, and invalidate the captures that a real driver would. */
int check_unsafe_call(void);
int check_context_wait(void);
int check_legacy(Stream *s);
int check_not_capturing(Stream *s);
int check_stream_use(Stream *s);
int check_stream_wait(Stream *s);
int check_event_wait(Event *e);
Op *add_node(Stream *s, Op fields);
int wait_in_capture(Stream *s, Event *e, int external);
void abandon_capture(Stream *s);

/* memory.c */
char *reach(Op *op, Address at, size_t len);
int may_replay_allocation(Op *node, int auto_free);
void replay_allocation(Op *node);

#pragma GCC visibility pop

static inline void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)
#define TRY(check) do { int code = (check); if (code) return code; } while (0)
#define DEMAND(condition, what, code) if (!(condition)) return fault(__func__, what, code)
#define IN_CONTEXT LOCKED; DEMAND(current, "no context is current", INVALID_CONTEXT); catch_up()
#define LIVE_EVENT(e) DEMAND(!e->destroyed, "the event is destroyed", INVALID_HANDLE)
#define OWN_EVENT(e) LIVE_EVENT(e); DEMAND(e->context == current, "the event is of another context", INVALID_HANDLE)

/* Declares `s`, for a question about a stream of any context. */
#define ABOUT_STREAM(handle) LOCKED; \
    DEMAND(current || (uintptr_t)handle > 2, "no context is current", INVALID_CONTEXT); \
    Stream *s = resolve(handle); \
    DEMAND(!s->destroyed, "the stream is destroyed", INVALID_HANDLE)
/* The same, for a stream of the current context. */
#define ON_STREAM(handle) ABOUT_STREAM(handle); \
    DEMAND(s->context == current, "the stream's context is not current", INVALID_HANDLE); catch_up()
/* The same, for a call that queues work on it. */
#define QUEUE_ON(handle) ON_STREAM(handle); TRY(check_stream_use(s))
