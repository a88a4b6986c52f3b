// Checks ggml's attention or softmax on one shape, then prints its median time in ms. On Vulkan, for
// ggml.py, the path that it took and the adapter's matrix extension follow. With ON_CPU defined, for
// ggml_cpu.py, its version does.
// Exit status: 0 done, 1 failed, 3 ggml cannot run it.

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <ggml-alloc.h>
#include <ggml-backend.h>
#ifdef ON_CPU
#include <ggml-cpu.h>
#else
#include <ggml-vulkan.h>
#endif
#include <ggml.h>

enum { EXIT_UNSUPPORTED = 3, CHECKED_ROWS = 16, MIN_RUNS = 5, MAX_RUNS = 1000 };
// Drawing each value of a large input would outlast the timing. A prime period keeps rows distinct.
enum { RANDOM_PERIOD = 1000003 };
static const double WARM_UP_MS = 200, TIMED_MS = 1000;

#define STOP(status, ...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(status))
#define FAIL(...) STOP(EXIT_FAILURE, __VA_ARGS__)

typedef struct {
    bool softmax, causal;
    enum ggml_type type;
    int64_t batch, heads, kv_heads, queries, keys, dim, window, keep_first;
} Case;

// A tensor on the device, and its stored values on the host.
typedef struct {
    struct ggml_tensor *tensor;
    float *values;
} Input;

typedef struct {
    Input q, k, v, scores;
    struct ggml_tensor *mask, *out;
} Operation;

static void *zeroed(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) FAIL("out of host memory");
    return memory;
}

static bool visible(const Case *c, int64_t query, int64_t key) {
    int64_t position = query + c->keys - c->queries;
    if (c->causal && key > position) return false;
    return !c->window || key > position - c->window || key < c->keep_first;
}

#ifdef ON_CPU
static ggml_backend_t open_device(const char *adapter) {
    (void)adapter;
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, atoi(getenv("OMP_NUM_THREADS")));
    return backend;
}

static void print_result(double ms) { printf("%.6f %s\n", ms, ggml_version()); }
#else
// From ggml_shaders.c.
extern atomic_int shaders, shaders_with_matrices;

// ggml names a device's matrix extension only in its log, when it lists the devices.
static char matrix_cores[32] = "unknown";

static void watch_log(enum ggml_log_level level, const char *text, void *adapter) {
    const char *found = strstr(text, "matrix cores:");
    if (found && strstr(text, adapter)) sscanf(found, "matrix cores: %31s", matrix_cores);
    if (level != GGML_LOG_LEVEL_DEBUG) fputs(text, stderr);
}

static ggml_backend_t open_device(const char *adapter) {
    ggml_log_set(watch_log, (void *)adapter);
    for (int i = 0; i < ggml_backend_vk_get_device_count(); i++) {
        char name[256];
        ggml_backend_vk_get_device_description(i, name, sizeof name);
        if (strcmp(name, adapter) == 0) return ggml_backend_vk_init(i);
    }
    FAIL("ggml sees no Vulkan device named '%s'; try setting GGML_VK_VISIBLE_DEVICES", adapter);
}

static void print_result(double ms) {
    const char *path = shaders_with_matrices ? "matrix" : shaders ? "scalar" : "unknown";
    printf("%.6f %s %s\n", ms, path, matrix_cores);
}
#endif

// As in llama.cpp: an f16 mask shared by all heads, grouped heads by broadcasting, f32 queries
// whatever the type of the keys and values, and f32 sums.
static Operation describe(struct ggml_context *ctx, const Case *c) {
    Operation op = {0};
    // A lone causal query sees every key, so ggml is spared the mask.
    if (c->window || (c->causal && c->queries > 1))
        op.mask = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, c->keys, c->queries);
    if (c->softmax) {
        op.scores.tensor =
            ggml_new_tensor_4d(ctx, c->type, c->keys, c->queries, c->heads, c->batch);
        op.out = ggml_soft_max_ext(ctx, op.scores.tensor, op.mask, 1, 0);
        return op;
    }
    op.q.tensor = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, c->dim, c->queries, c->heads, c->batch);
    op.k.tensor = ggml_new_tensor_4d(ctx, c->type, c->dim, c->keys, c->kv_heads, c->batch);
    op.v.tensor = ggml_dup_tensor(ctx, op.k.tensor);
    float scale = 1 / sqrtf(c->dim);
    op.out = ggml_flash_attn_ext(ctx, op.q.tensor, op.k.tensor, op.v.tensor, op.mask, scale, 0, 0);
#ifndef ON_CPU
    ggml_flash_attn_ext_set_prec(op.out, GGML_PREC_F32);
#endif
    return op;
}

static void upload_unit_normal(Input *input) {
    struct ggml_tensor *tensor = input->tensor;
    if (!tensor) return;
    int64_t count = ggml_nelements(tensor);
    float *values = input->values = zeroed(count, sizeof(float));
    for (int64_t i = 0; i < count; i++)
        values[i] = i < RANDOM_PERIOD ? sqrt(-2 * log(1 - drand48())) * cos(2 * M_PI * drand48())
                                      : values[i - RANDOM_PERIOD];
    if (tensor->type == GGML_TYPE_F32) {
        ggml_backend_tensor_set(tensor, values, 0, ggml_nbytes(tensor));
        return;
    }
    const struct ggml_type_traits *traits = ggml_get_type_traits(tensor->type);
    void *stored = zeroed(ggml_nbytes(tensor), 1);
    traits->from_float_ref(values, stored, count);
    traits->to_float(stored, values, count);
    ggml_backend_tensor_set(tensor, stored, 0, ggml_nbytes(tensor));
    free(stored);
}

static void upload_mask(struct ggml_tensor *mask, const Case *c) {
    ggml_fp16_t *values = zeroed(ggml_nbytes(mask), 1), hidden = ggml_fp32_to_fp16(-INFINITY);
    for (int64_t i = 0; i < c->queries; i++)
        for (int64_t j = 0; j < c->keys; j++)
            if (!visible(c, i, j)) values[i * c->keys + j] = hidden;
    ggml_backend_tensor_set(mask, values, 0, ggml_nbytes(mask));
    free(values);
}

// Where the keys or values of a row's group start. Rows count through [batch, head, query].
static int64_t kv_start(const Case *c, int64_t row) {
    return row / c->queries / (c->heads / c->kv_heads) * c->keys * c->dim;
}

static double logit(const Operation *op, const Case *c, int64_t row, int64_t key) {
    if (c->softmax) return op->scores.values[row * c->keys + key];
    const float *q = op->q.values + row * c->dim;
    const float *k = op->k.values + kv_start(c, row) + key * c->dim;
    double dot = 0;
    for (int64_t d = 0; d < c->dim; d++) dot += (double)q[d] * k[d];
    return dot / sqrt(c->dim);
}

// One row of the result in double precision, or NULL if it sees no key.
static double *expected_row(const Operation *op, const Case *c, int64_t row) {
    double *weights = zeroed(c->keys, sizeof(double)), sum = 0;
    // Unit-normal inputs can't overflow a double, so no maximum is subtracted.
    for (int64_t j = 0; j < c->keys; j++)
        if (visible(c, row % c->queries, j)) sum += weights[j] = exp(logit(op, c, row, j));
    if (sum == 0) {
        free(weights);
        return NULL;
    }
    for (int64_t j = 0; j < c->keys; j++) weights[j] /= sum;
    if (c->softmax) return weights;

    double *out = zeroed(c->dim, sizeof(double));
    const float *v = op->v.values + kv_start(c, row);
    for (int64_t j = 0; j < c->keys; j++)
        for (int64_t d = 0; d < c->dim; d++) out[d] += weights[j] * v[j * c->dim + d];
    free(weights);
    return out;
}

static void check_row(const Operation *op, const Case *c, int64_t row) {
    double *expected = expected_row(op, c, row);
    if (!expected) return;
    int64_t query = row % c->queries, head = row / c->queries % c->heads;
    int64_t batch = row / c->queries / c->heads, width = op->out->ne[0];
    // Attention comes back as [batch, query, head].
    int64_t stored_row = c->softmax ? row : (batch * c->queries + query) * c->heads + head;
    float *found = zeroed(width, sizeof(float));
    ggml_backend_tensor_get(op->out, found, stored_row * op->out->nb[1], width * sizeof(float));

    // Long rows have small results, which an absolute bound would hardly test.
    double largest = 0;
    for (int64_t i = 0; i < width; i++) largest = fmax(largest, fabs(expected[i]));
    double bound = largest * (c->type == GGML_TYPE_F32 ? 1e-4 : 3e-2);
    for (int64_t i = 0; i < width; i++)
        if (!(fabs(found[i] - expected[i]) <= bound))
            FAIL("wrong result in row %lld, entry %lld: %.7g, expected %.7g within %.2g",
                 (long long)row, (long long)i, found[i], expected[i], bound);
    free(found);
    free(expected);
}

// The call returns when the device has finished.
static double run_ms(ggml_backend_t backend, struct ggml_cgraph *graph) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    enum ggml_status status = ggml_backend_graph_compute(backend, graph);
    clock_gettime(CLOCK_MONOTONIC, &end);
    if (status != GGML_STATUS_SUCCESS) FAIL("%s", ggml_status_to_string(status));
    return (end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double median_ms(ggml_backend_t backend, struct ggml_cgraph *graph) {
    for (double spent = 0; spent < WARM_UP_MS;) spent += run_ms(backend, graph);
    double times[MAX_RUNS], spent = 0;
    int runs = 0;
    while (runs < MIN_RUNS || (runs < MAX_RUNS && spent < TIMED_MS))
        spent += times[runs++] = run_ms(backend, graph);
    qsort(times, runs, sizeof *times, ascending);
    return (times[(runs - 1) / 2] + times[runs / 2]) / 2;
}

static enum ggml_type parse_type(const char *name) {
    if (strcmp(name, "f32") == 0) return GGML_TYPE_F32;
    if (strcmp(name, "f16") == 0) return GGML_TYPE_F16;
    if (strcmp(name, "bf16") == 0) return GGML_TYPE_BF16;
    if (strcmp(name, "q8_0") == 0) return GGML_TYPE_Q8_0;
    if (strcmp(name, "q4_1") == 0) return GGML_TYPE_Q4_1;
    FAIL("unknown type %s", name);
}

int main(int argc, char **argv) {
    if (argc != 13)
        FAIL("usage: %s ADAPTER attention|softmax DTYPE BATCH HEADS KV_HEADS QUERIES KEYS DIM "
             "CAUSAL WINDOW KEEP_FIRST", argv[0]);
    Case c = {
        .softmax = strcmp(argv[2], "softmax") == 0,
        .type = parse_type(argv[3]),
        .batch = atoll(argv[4]),
        .heads = atoll(argv[5]),
        .kv_heads = atoll(argv[6]),
        .queries = atoll(argv[7]),
        .keys = atoll(argv[8]),
        .dim = atoll(argv[9]),
        .causal = atoll(argv[10]),
        .window = atoll(argv[11]),
        .keep_first = atoll(argv[12]),
    };

    ggml_backend_t backend = open_device(argv[1]);
    struct ggml_context *ctx = ggml_init((struct ggml_init_params){
        .mem_size = 8 * ggml_tensor_overhead() + ggml_graph_overhead(),
        .no_alloc = true,
    });
    Operation op = describe(ctx, &c);
    if (!ggml_backend_supports_op(backend, op.out))
        STOP(EXIT_UNSUPPORTED, "no %s %s kernel for this shape", argv[3], argv[2]);
    struct ggml_cgraph *graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, op.out);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(ctx, backend);
    if (!buffer) STOP(EXIT_UNSUPPORTED, "out of device memory");

    Input *inputs[] = {&op.q, &op.k, &op.v, &op.scores};
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) upload_unit_normal(inputs[i]);
    if (op.mask) upload_mask(op.mask, &c);

    run_ms(backend, graph);
    int64_t rows = c.batch * c.heads * c.queries;
    check_row(&op, &c, 0);
    check_row(&op, &c, rows - 1);
    for (int i = 2; i < CHECKED_ROWS; i++) check_row(&op, &c, drand48() * rows);

    print_result(median_ms(backend, graph));
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
    ggml_backend_free(backend);
    return EXIT_SUCCESS;
}
