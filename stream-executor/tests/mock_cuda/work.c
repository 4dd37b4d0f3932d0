// The part of cuda.c that has memory, streams, events and graphs.
//
// Queued work is done as late as the driver may do it: when the host waits for it. So a missing wait gives a wrong
// result, and memory that is freed too soon gives a fault. Of kernels it knows two from ../suite/kernels.ptx,
// and those that steer conditional nodes.

enum { OUT_OF_MEMORY = 2, ILLEGAL_ADDRESS = 700, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901 };

#define EXECUTES setting("MOCK_EXECUTE", 0)
#define MEMORY_BYTES ((size_t)setting("MOCK_MEMORY_MIB", 80 << 10) << 20)

static pthread_mutex_t driver = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static void unlock(int *unused) { pthread_mutex_unlock(&driver); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&driver)

// As on a GPU, the first fault fails every later wait.
static int fault;

// ---- Memory

struct Block { char *start; size_t size; struct Block *next; };
static struct Block *blocks;
static size_t bytes_in_use, bytes_in_pool;

static int is_mapped(const char *start, size_t size) {
    for (struct Block *block = blocks; block; block = block->next)
        if (start >= block->start && start + size <= block->start + block->size) return 1;
    fault = ILLEGAL_ADDRESS;
    return 0;
}

static struct Block **block_at(char *start) {
    struct Block **link = &blocks;
    while ((*link)->start != start) link = &(*link)->next;
    return link;
}

static void unmap(char *start) {
    struct Block **link = block_at(start), *block = *link;
    *link = block->next;
    munmap(start, block->size);
    free(block);
}

int cuDeviceTotalMem_v2(size_t *bytes) { *bytes = MEMORY_BYTES; return SUCCESS; }
int cuMemGetInfo_v2(size_t *unused, size_t *all) { *all = MEMORY_BYTES; *unused = *all - bytes_in_use; return SUCCESS; }

int cuMemAlloc_v2(char **address, size_t size) {
    LOCKED;
    if (size > MEMORY_BYTES - bytes_in_use) return OUT_OF_MEMORY;
    *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*address == MAP_FAILED) return OUT_OF_MEMORY;
    struct Block *block = malloc(sizeof *block);
    *block = (struct Block){*address, size, blocks};
    blocks = block;
    bytes_in_use += size;
    return SUCCESS;
}

int cuMemFree_v2(char *address) { LOCKED; bytes_in_use -= (*block_at(address))->size; unmap(address); return SUCCESS; }
int cuMemHostAlloc(void **address, size_t size) { *address = calloc(size, 1); return SUCCESS; }
int cuMemFreeHost(void *address) { free(address); return SUCCESS; }

CREATES(cuMemPoolCreate) SUCCEEDS(cuMemPoolDestroy) SUCCEEDS(cuMemPoolSetAttribute) SUCCEEDS(cuMemPoolTrimTo)
int cuMemPoolGetAttribute(void *pool, int attribute, size_t *bytes) { *bytes = bytes_in_pool; return SUCCESS; }

int cuMemAllocFromPoolAsync(char **address, size_t size) {
    LOCKED;
    int status = cuMemAlloc_v2(address, size);
    if (status == SUCCESS) bytes_in_pool += size;
    return status;
}

// ---- Streams

enum Kind { NOTHING, INCREMENT, BELOW_FIVE, COPY, UPLOAD, FILL, FREE, WAIT, CHILD, SELECT_BRANCH, COUNT_DOWN, IF, WHILE };

struct Work {
    enum Kind kind;
    char *to, *from;
    // Bytes, or for WAIT how much of `stream` must be done.
    size_t size;
    unsigned pattern, pattern_bytes;
    struct Stream *stream;
    struct List *child;
    // What a kernel node launches.
    struct Function *function;
    struct LaunchConfig config;
    unsigned cluster;
    // The parameters of a kernel that sets handles. A handle is the address of its value.
    uint64_t words[12];
};

struct List { struct Work *items; size_t count; int is_body; };
// Streams are never freed, since events point to them.
struct Stream { struct List queue; size_t done; struct List *capture; int is_invalidated; struct Stream *next; };
struct Event { struct Stream *stream; size_t count; };
static struct Stream *streams;

static size_t append(struct List *list, struct Work work) {
    if ((list->count & (list->count - 1)) == 0) list->items = realloc(list->items, (2 * list->count + 1) * sizeof work);
    list->items[list->count] = work;
    return ++list->count;
}

static int finish(struct Stream *stream, size_t count);

static void perform(struct Work work) {
    if (work.kind == WAIT) finish(work.stream, work.size);
    if (work.kind == FREE) unmap(work.to);
    if (fault || !EXECUTES) return;
    switch (work.kind) {
    case INCREMENT:
        if (is_mapped(work.from, work.size) && is_mapped(work.to, work.size))
            for (size_t at = 0; at < work.size / 4; at++) ((uint32_t *)work.to)[at] = ((uint32_t *)work.from)[at] + 1;
        break;
    case BELOW_FIVE: if (is_mapped(work.from, 4) && is_mapped(work.to, 1)) *work.to = *(uint32_t *)work.from < 5; break;
    case COPY: if (is_mapped(work.from, work.size) && is_mapped(work.to, work.size)) memcpy(work.to, work.from, work.size); break;
    case UPLOAD: if (is_mapped(work.to, work.size)) memcpy(work.to, work.from, work.size); break;
    case FILL:
        if (is_mapped(work.to, work.size))
            for (size_t at = 0; at < work.size; at++) work.to[at] = work.pattern >> 8 * (at % work.pattern_bytes);
        break;
    case SELECT_BRANCH:
        if (is_mapped((char *)work.words[0], work.words[1])) {
            uint64_t picked = work.words[1] == 1 ? *(char *)work.words[0] == 0 : *(uint32_t *)work.words[0];
            for (size_t at = 0; at < work.words[3]; at++)
                *(char *)work.words[5 + 2 * at] = (picked < work.words[2] ? picked : work.words[2]) == work.words[4 + 2 * at];
        }
        break;
    case COUNT_DOWN:
        if (is_mapped((char *)work.words[0], 8)) {
            uint64_t *left = (uint64_t *)work.words[0];
            *left = work.words[1] ? work.words[1] : *left - 1;
            *(char *)work.words[2] = *left != 0;
        }
        break;
    case CHILD: case IF: case WHILE:
        while (!fault && (work.kind == CHILD || *work.to)) {
            for (size_t at = 0; at < work.child->count; at++) perform(work.child->items[at]);
            if (work.kind != WHILE) break;
        }
        break;
    default: break;
    }
}

static int finish(struct Stream *stream, size_t count) {
    LOCKED;
    while (stream && stream->done < count) perform(stream->queue.items[stream->done++]);
    return fault;
}

static int enqueue(struct Stream *stream, struct Work work) {
    LOCKED;
    if (stream->is_invalidated) return CAPTURE_INVALIDATED;
    append(stream->capture ? stream->capture : &stream->queue, work);
    return SUCCESS;
}

int cuStreamCreate(struct Stream **stream) {
    LOCKED;
    *stream = calloc(1, sizeof **stream);
    (*stream)->next = streams;
    streams = *stream;
    return SUCCESS;
}

int cuStreamSynchronize(struct Stream *stream) { LOCKED; return finish(stream, stream->queue.count); }
int cuStreamDestroy_v2(struct Stream *stream) { return cuStreamSynchronize(stream); }

int cuCtxSynchronize(void) {
    LOCKED;
    int status = SUCCESS;
    for (struct Stream *stream = streams; stream; stream = stream->next)
        if (stream->capture) { stream->is_invalidated = 1; status = CAPTURE_UNSUPPORTED; }
    for (struct Stream *stream = streams; stream && status == SUCCESS; stream = stream->next) status = cuStreamSynchronize(stream);
    return status;
}

int cuMemFreeAsync(char *address, struct Stream *stream) {
    LOCKED;
    bytes_in_use -= (*block_at(address))->size;
    bytes_in_pool -= (*block_at(address))->size;
    return enqueue(stream, (struct Work){FREE, address});
}

static struct Work fill(char *to, unsigned pattern, unsigned bytes, size_t count) {
    return (struct Work){FILL, to, NULL, bytes * count, pattern, bytes};
}

int cuMemsetD8Async(char *to, uint8_t value, size_t count, struct Stream *on) { return enqueue(on, fill(to, value, 1, count)); }
int cuMemsetD16Async(char *to, uint16_t value, size_t count, struct Stream *on) { return enqueue(on, fill(to, value, 2, count)); }
int cuMemsetD32Async(char *to, uint32_t value, size_t count, struct Stream *on) { return enqueue(on, fill(to, value, 4, count)); }
int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t size, struct Stream *on) { return enqueue(on, (struct Work){COPY, to, from, size}); }

int cuMemcpyPeerAsync(char *to, void *here, char *from, void *there, size_t size, struct Stream *on) {
    return here == there ? INVALID_VALUE : cuMemcpyDtoDAsync_v2(to, from, size, on);
}

// The runner sends up to 64 KiB from pageable memory, which is read at once, and more from pinned memory, which is not.
int cuMemcpyHtoDAsync_v2(char *to, char *from, size_t size, struct Stream *stream) {
    return enqueue(stream, (struct Work){UPLOAD, to, size <= 64 << 10 ? memcpy(malloc(size), from, size) : from, size});
}

int cuMemcpyDtoHAsync_v2(char *to, char *from, size_t size, struct Stream *stream) {
    LOCKED;
    if (cuStreamSynchronize(stream) == SUCCESS && EXECUTES && is_mapped(from, size)) memcpy(to, from, size);
    return fault;
}

// ---- Events

int cuEventCreate(struct Event **event) { *event = calloc(1, sizeof **event); return SUCCESS; }
int cuEventDestroy_v2(struct Event *event) { free(event); return SUCCESS; }
int cuEventRecord(struct Event *event, struct Stream *stream) { LOCKED; *event = (struct Event){stream, stream->queue.count}; return fault; }
int cuEventQuery(struct Event *event) { LOCKED; return event->stream && event->stream->done < event->count && !fault ? NOT_READY : fault; }

int cuEventElapsedTime(float *milliseconds) { *milliseconds = 1; return SUCCESS; }

// The pause lets the host run ahead of a thread that waits for every event.
int cuEventSynchronize(struct Event *event) {
    if (cuEventQuery(event) == NOT_READY) usleep(200);
    return finish(event->stream, event->count);
}

int cuStreamWaitEvent(struct Stream *stream, struct Event *event) {
    return enqueue(stream, (struct Work){WAIT, .stream = event->stream, .size = event->count});
}

// ---- Launches

static struct Work kernel(struct Function *function, struct LaunchConfig config, char ***parameters) {
    struct Work work = {.function = function, .config = config, .cluster = 1};
    work.kind = !strcmp(function->name, "increment") ? INCREMENT : !strcmp(function->name, "below_five") ? BELOW_FIVE : NOTHING;
    if (work.kind != NOTHING) { work.from = *parameters[0]; work.to = *parameters[1]; }
    int words = !strcmp(function->name, "select_branch") ? 12 : !strcmp(function->name, "count_down") ? 3 : 0;
    if (words) work.kind = words == 3 ? COUNT_DOWN : SELECT_BRANCH;
    for (int at = 0; at < words; at++) work.words[at] = (uint64_t)*parameters[at];
    work.size = 4ull * config.grid[0] * config.block[0];
    return work;
}

static int launch(struct Stream *stream, struct Work work) {
    int status = work.function ? check_launch(&work.config, work.function, work.cluster) : SUCCESS;
    return status == SUCCESS ? enqueue(stream, work) : status;
}

int cuLaunchKernelEx(const struct LaunchConfig *config, struct Function *function, char ***parameters) {
    struct Work work = kernel(function, *config, parameters);
    for (unsigned at = 0; at < config->count; at++)
        if (config->attributes[at].id == CLUSTER_DIMENSION) work.cluster = config->attributes[at].value[0];
    return launch(config->stream, work);
}

// ---- Graphs. Nodes run in the order of their creation, which every edge follows.

struct Node { struct List *graph; size_t index; };
struct KernelNode { struct Function *function; unsigned grid[3], block[3], shared_bytes; char ***parameters; };
struct CopySide { size_t x, y, z, level; int type; void *host; char *device; void *array, *reserved; size_t pitch, height; };
struct CopyNode { struct CopySide from, to; size_t width; };
struct FillNode { char *to; size_t pitch; unsigned pattern, pattern_bytes; size_t width; };

static struct List *clone_of(const struct List *graph) {
    struct List *copy = calloc(1, sizeof *copy);
    for (size_t at = 0; at < graph->count; at++) append(copy, graph->items[at]);
    return copy;
}

static struct Work of_kernel(const struct KernelNode *it) {
    return kernel(it->function, (struct LaunchConfig){{it->grid[0]}, {it->block[0]}, it->shared_bytes}, it->parameters);
}
static struct Work of_copy(const struct CopyNode *it) { return (struct Work){COPY, it->to.device, it->from.device, it->width}; }
static struct Work of_fill(const struct FillNode *it) { return fill(it->to, it->pattern, it->pattern_bytes, it->width); }
static struct Work of_child(const struct List *graph) { return (struct Work){CHILD, .child = clone_of(graph)}; }

static int add_node(struct Node **node, struct List *graph, struct Work work) {
    *node = malloc(sizeof **node);
    **node = (struct Node){graph, append(graph, work) - 1};
    return SUCCESS;
}

static int patch_node(struct List *executable, struct Node *node, struct Work work) {
    struct Work *old = &(node->graph->is_body ? node->graph : executable)->items[node->index];
    if (old->kind != work.kind || (work.kind == CHILD && old->child->count != work.child->count)) return INVALID_VALUE;
    work.cluster = old->cluster;
    *old = work;
    return SUCCESS;
}

#define NODES(add, patch, convert) \
    int add(struct Node **node, struct List *graph, void *after, size_t count, void *of) { return add_node(node, graph, convert(of)); } \
    int patch(struct List *executable, struct Node *node, void *of) { return patch_node(executable, node, convert(of)); }

NODES(cuGraphAddKernelNode_v2, cuGraphExecKernelNodeSetParams_v2, of_kernel)
NODES(cuGraphAddMemcpyNode, cuGraphExecMemcpyNodeSetParams, of_copy)
NODES(cuGraphAddMemsetNode, cuGraphExecMemsetNodeSetParams, of_fill)
NODES(cuGraphAddChildGraphNode, cuGraphExecChildGraphNodeSetParams, of_child)

int cuGraphKernelNodeSetAttribute(struct Node *node, int id, const unsigned *value) {
    if (id == CLUSTER_DIMENSION) node->graph->items[node->index].cluster = *value;
    return SUCCESS;
}

struct ConditionalNode { int type, reserved[3]; char *handle; int is_loop; unsigned size; struct List **bodies; };

int cuGraphConditionalHandleCreate(char **handle) { SINCE(12040); *handle = calloc(1, 1); return SUCCESS; }

int cuGraphAddNode(struct Node **node, struct List *graph, void *after, size_t count, struct ConditionalNode *of) {
    SINCE(12040);
    if (of->type != 13 || of->size != 1 || setting("MOCK_REFUSE_CONDITIONALS", 0)) return INVALID_VALUE;
    of->bodies = malloc(sizeof *of->bodies);
    *of->bodies = calloc(1, sizeof **of->bodies);
    (*of->bodies)->is_body = 1;
    return add_node(node, graph, (struct Work){of->is_loop ? WHILE : IF, of->handle, .child = *of->bodies});
}

int cuGraphAddDependencies_v2() { SINCE(12030); LOG("programmatic edge\n"); return SUCCESS; }

// CUPTI cannot take two threads at one GPU's graphs. The pause gives a second one time to arrive.
static int threads_at_graphs[64];
static void check_alone(void) {
    if (__sync_add_and_fetch(&threads_at_graphs[current_gpu], 1) > 1) {
        fprintf(stderr, "two threads work on graphs at once\n");
        abort();
    }
    usleep(100);
    __sync_sub_and_fetch(&threads_at_graphs[current_gpu], 1);
}

int cuGraphCreate(struct List **graph) { *graph = calloc(1, sizeof **graph); return SUCCESS; }
int cuGraphDestroy(struct List *graph) { check_alone(); free(graph->items); free(graph); return SUCCESS; }
int cuGraphInstantiateWithFlags(struct List **executable, struct List *graph) {
    check_alone();
    *executable = clone_of(graph);
    return SUCCESS;
}
int cuGraphExecDestroy(struct List *executable) { return cuGraphDestroy(executable); }

// A later patch must not reach a launch that is queued.
static struct Work frozen(struct Work work) {
    if (!work.child) return work;
    work.child = clone_of(work.child);
    for (size_t at = 0; at < work.child->count; at++) work.child->items[at] = frozen(work.child->items[at]);
    return work;
}

static int launch_all(struct Stream *stream, const struct List *graph) {
    int status = SUCCESS;
    for (const struct Work *work = graph->items; status == SUCCESS && work < graph->items + graph->count; work++)
        status = work->kind == CHILD ? launch_all(stream, work->child) : launch(stream, frozen(*work));
    return status;
}

// The GPU that fails lets a peer launch first, so that the log has one order.
static int launched_graphs;
static void await_peer(void) {
    for (int waited_ms = 0; waited_ms < 5000 && !__atomic_load_n(&launched_graphs, __ATOMIC_SEQ_CST); waited_ms++) usleep(1000);
}

int cuGraphLaunch(struct List *executable, struct Stream *stream) {
    check_alone();
    if (current_gpu == setting("MOCK_FAIL_GPU", -1)) await_peer();
    LOG("graph launch\n");
    int status = launch_all(stream, executable);
    __sync_add_and_fetch(&launched_graphs, 1);
    return status;
}
int cuStreamBeginCapture_v2(struct Stream *stream) { LOCKED; return cuGraphCreate(&stream->capture); }

int cuStreamEndCapture(struct Stream *stream, struct List **graph) {
    LOCKED;
    int status = stream->is_invalidated ? CAPTURE_INVALIDATED : SUCCESS;
    *graph = status == SUCCESS ? stream->capture : NULL;
    stream->capture = NULL;
    stream->is_invalidated = 0;
    return status;
}
