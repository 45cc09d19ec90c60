/* Allocations and copies. */
#include "sim.h"
#include <sys/mman.h>

enum { FRESH = 0xcd, FREED = 0xdd, STAGING_BYTES = 2 << 20 };
enum Kind { DEVICE, POOL, GRAPH, PINNED, MANAGED };

/* `given_back` is set when the host calls a free, and `freed` when that free has run. A graph's
 * memory starts with both, and each launch allocates it anew at the same address. */
typedef struct Block {
    Address at;
    size_t len;
    char *bytes;
    Context *context;
    enum Kind kind;
    int given_back, freed, has_free_node;
    struct Block *next;
} Block;

static Block *blocks;

static int on_host(enum Kind kind) { return kind == PINNED || kind == MANAGED; }

static Block *block_at(Address at) {
    Block *b = blocks;
    while (b && !(b->at <= at && at < b->at + b->len)) b = b->next;
    return b;
}

/* The bytes behind device addresses, as queued work sees them. */
char *reach(Op *op, Address at, size_t len) {
    Block *b = block_at(at);
    if (!b || at + len > b->at + b->len) fault("queued work", "out of bounds", 0), abort();
    if (b->freed) fault("queued work", "use after free", 0);
    if (!on_host(b->kind) && !op->any_device && b->context != op->context) fault("queued work", "memory of another device", 0);
    return b->bytes + (at - b->at);
}

/* ---- Allocating and freeing ---- */

static int allocate(Address *out, size_t len, enum Kind kind) {
    calls[ALLOCATIONS]++;
    if (len > DEVICE_BYTES) return OUT_OF_MEMORY;
    if (!len) return *out = 0, 0;
    /* Addresses are never reused, so a stale one is always caught. */
    char *at = mmap(NULL, len, on_host(kind) ? PROT_READ | PROT_WRITE : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    Block *b = malloc(sizeof *b);
    *b = (Block){(Address)at, len, memset(on_host(kind) ? at : malloc(len), FRESH, len), current, kind, .next = blocks};
    if (kind == GRAPH) b->given_back = b->freed = 1; else live_objects++;
    return blocks = b, *out = b->at, 0;
}

static void run_allocate(Op *op) {
    Block *b = op->host;
    memset(b->bytes, FRESH, b->len), b->freed = 0;
}

static void run_free(Op *op) {
    Block *b = op->host;
    memset(b->bytes, FREED, b->len), b->freed = 1;
}

static int give_back(Stream *s, Address at) {
    if (!at) return 0;
    Block *b = block_at(at);
    DEMAND(b && b->at == at, "not an allocation", INVALID_VALUE);
    DEMAND(on_host(b->kind) || b->context == current, "memory of another context", INVALID_CONTEXT);
    Op op = {run_free, .host = b};
    if (s && s->capture) {
        if (b->kind != GRAPH) return INVALID_VALUE;
        DEMAND(!b->has_free_node, "double free", INVALID_VALUE);
        return b->has_free_node = 1, queue(s, op), 0;
    }
    DEMAND(!b->given_back, b->kind == GRAPH ? "no launch has left this memory allocated" : "double free", INVALID_VALUE);
    b->given_back = 1, live_objects--;
    if (s) s->used_pool |= b->kind != DEVICE, queue(s, op); else finish_context(), run_free(&op);
    return 0;
}

/* A graph cannot allocate again what its last launch left allocated, unless it was told to free that first. */
int may_replay_allocation(Op *node, int auto_free) {
    return node->run != run_allocate || auto_free || ((Block *)node->host)->given_back;
}

/* Does on the host, for a node that is being launched, what the call behind it would have done. */
void replay_allocation(Op *node) {
    Block *b = node->host;
    if (node->run == run_allocate) live_objects += b->given_back, b->given_back = 0;
    if (node->run != run_free) return;
    if (b->given_back) fault("cuGraphLaunch", "double free", 0); else b->given_back = 1, live_objects--;
}

#define UNSAFE_CALL IN_CONTEXT; TRY(check_unsafe_call())
int cuMemAlloc_v2(Address *out, size_t len) { UNSAFE_CALL; return allocate(out, len, DEVICE); }
int cuMemAllocManaged(Address *out, size_t len, unsigned flags) { UNSAFE_CALL; return allocate(out, len, MANAGED); }
int cuMemHostAlloc(Address *out, size_t len, unsigned flags) { UNSAFE_CALL; return allocate(out, len, PINNED); }
int cuMemFree_v2(Address at) { UNSAFE_CALL; return give_back(NULL, at); }
int cuMemFreeHost(Address at) { UNSAFE_CALL; return give_back(NULL, at); }

int cuMemAllocAsync(Address *out, size_t len, void *stream) {
    QUEUE_ON(stream);
    if (!s->capture) TRY(check_unsafe_call());
    TRY(allocate(out, len, s->capture ? GRAPH : POOL));
    if (s->capture && len) queue(s, (Op){run_allocate, .host = block_at(*out)});
    s->used_pool |= !s->capture && len;
    return 0;
}

int cuMemFreeAsync(Address at, void *stream) {
    QUEUE_ON(stream);
    if (!s->capture) TRY(check_unsafe_call());
    return give_back(s, at);
}

/* Needs no context. Pageable and freed memory are unknown to the driver. */
int cuPointerGetAttribute(void *out, int attribute, Address at) {
    enum { CONTEXT = 1, MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9 };
    enum { TYPE_HOST = 1, TYPE_DEVICE = 2 };
    LOCKED;
    Block *b = block_at(at);
    if (!b || (b->given_back && b->kind != GRAPH)) return INVALID_VALUE;
    switch (attribute) {
    case CONTEXT: return *(Context **)out = b->kind == POOL || b->kind == GRAPH ? NULL : b->context, 0;
    case MEMORY_TYPE: return *(unsigned *)out = b->kind == PINNED ? TYPE_HOST : TYPE_DEVICE, 0;
    case IS_MANAGED: return *(unsigned *)out = b->kind == MANAGED, 0;
    case DEVICE_ORDINAL: return *(int *)out = b->context - contexts, 0;
    default: return NOT_SUPPORTED;
    }
}

/* ---- Copies ---- */

static void run_copy(Op *op) { memmove(reach(op, op->to, op->len), reach(op, op->from, op->len), op->len); }
static void run_download(Op *op) { memcpy(op->host, reach(op, op->from, op->len), op->len); }
static void run_set(Op *op) { memset(reach(op, op->to, op->len), op->value, op->len); }

static void run_upload(Op *op) {
    memcpy(reach(op, op->to, op->len), op->host, op->len);
    if (!op->replayed) free(op->host);
}

/* Pageable memory is read at once, unless the copy is captured, and more of it than a real driver can
 * stage makes the host wait for the stream. Other memory is read when the copy runs. */
static int upload(Stream *s, Op op) {
    op.run = block_at(op.from) ? run_copy : run_upload, op.host = (void *)op.from;
    if (op.run == run_upload && !s->capture && op.len) {
        if (op.len > STAGING_BYTES) wait_for(queue(s, (Op){}));
        op.host = memcpy(malloc(op.len), op.host, op.len);
    }
    if (op.len) queue(s, op);
    return calls[COPIES]++, 0;
}

/* cudarc counts on a copy to pageable memory being over when the call returns. CUDA does not
 * promise that, so a test can turn it off for its own thread. */
static __thread int late_downloads;
void sim_late_downloads(int on) { late_downloads = on; }

static int download(Stream *s, Op op) {
    op.run = op.len ? run_download : NULL, op.host = (void *)op.to;
    Op *queued = queue(s, op);
    if (!late_downloads && !s->capture && !block_at(op.to)) wait_for(queued);
    return calls[COPIES]++, 0;
}

int cuMemsetD8Async(Address to, unsigned char value, size_t len, void *stream) {
    QUEUE_ON(stream);
    return queue(s, (Op){len ? run_set : NULL, .to = to, .len = len, .value = value}), 0;
}

int cuMemcpyDtoDAsync_v2(Address to, Address from, size_t len, void *stream) {
    QUEUE_ON(stream);
    return calls[COPIES]++, queue(s, (Op){len ? run_copy : NULL, .to = to, .from = from, .len = len}), 0;
}

int cuMemcpyHtoDAsync_v2(Address to, Address from, size_t len, void *stream) {
    QUEUE_ON(stream);
    return upload(s, (Op){.to = to, .from = from, .len = len});
}

int cuMemcpyDtoHAsync_v2(Address to, Address from, size_t len, void *stream) {
    QUEUE_ON(stream);
    return download(s, (Op){.to = to, .from = from, .len = len});
}

/* The addresses say where each side is, and either may be on another device. */
int cuMemcpyAsync(Address to, Address from, size_t len, void *stream) {
    QUEUE_ON(stream);
    Op op = {.to = to, .from = from, .len = len, .any_device = 1};
    if (block_at(to)) return upload(s, op);
    if (block_at(from)) return download(s, op);
    if (s->capture) return NOT_SUPPORTED;
    return calls[COPIES]++, wait_for(queue(s, (Op){})), memmove((void *)to, (void *)from, len), 0;
}
