// Attention's backward pass. Each group's weights are computed again. One thread does all of one head of one row, so
// that no sum depends on the number of threads.

#include "scores.h"

// All are contiguous. Those after the first four are for each row apart, and unused with absolute positions.
typedef struct {
    const float *result;           // [B][Q][N][H]
    float *query, *key, *value;    // [B][Q or K][N][H]
    float *distance_key;           // [B][N][R][H]
    float *segment_keys, *biases;  // [B][N][2][H] and [B][N][3][H]
} Gradients;

// The gradient of `n_rows` keys or values, while it is summed: line [h / 16][i] holds 16 entries of row i.
typedef struct {
    Line *lines;
    long n_rows;
} Sums;

typedef struct {
    Workspace workspace;
    Matrix key_HK, value;
    Line *kept, *scores, *query, *biases, *term;  // the last four are gradients; of the biases, [3][H] for each lane
    Sums key_sums, value_sums, distance_sums, segment_sums;
} Workshop;

// sums[first + i][h] += Σ over the lanes of weights[i] × panel[h]
static void add_outer(Sums sums, long first, const Line *weights, long n_rows, const Line *panel, long width) {
    Line rows[LANES];
    for (long h = 0; h < width; h += LANES) {
        pack((Matrix){(float *)(panel + h), LANES, 1}, width - h, LANES, rows);
        Line *out = sums.lines + h / LANES * sums.n_rows + first;
        multiply((Matrix){(float *)weights, LANES, 1}, n_rows, rows, LANES, out, ADD);
    }
}

static void write_out(Sums sums, long width, float *out, long stride) {
    for (long i = 0; i < sums.n_rows; i++)
        for (long h = 0; h < width; h += LANES) {
            const Line *line = sums.lines + h / LANES * sums.n_rows + i;
            if (h + LANES <= width) *(Line *)(out + i * stride + h) = *line;
            else memcpy(out + i * stride + h, line, (width - h) * sizeof(float));
        }
}

// The backward pass of `ask`, for term 0, 1 or 2: content, distance or segment.
static void ask_back(const Attention *a, const Group *g, const Workshop *w, int term, Matrix keys_HK, long n_keys,
                     const Line *scores, Sums sums, long first) {
    const float *biases[] = {a->content_bias, a->position_bias, a->segment_bias};
    long width = a->head_width;
    float scale = 1 / sqrt(width);
    put_asking(a, g, &w->workspace, biases[term]);
    add_outer(sums, first, scores, n_keys, w->workspace.panel, width);
    multiply(keys_HK, width, scores, n_keys, w->term, 0);
    for (long h = 0; h < width; h++) {
        EACH_PART w->query[h].part[part] += w->term[h].part[part] * scale;
        EACH_PART w->biases[term * width + h].part[part] += w->term[h].part[part] * scale;
    }
}

static void distances_back(const Attention *a, const Group *g, const Workshop *w) {
    const long *positions = of_keys(a, g, a->keys.positions);
    float *restrict band = memset(w->workspace.band, 0, g->n_distances * sizeof(Line));
    Ints queries[PARTS], entries[PARTS];
    EACH_LANE queries[lane / WIDTH][lane % WIDTH] = g->positions[lane];
    for (long k = 0; k < g->n_keys; k++) {
        EACH_PART entries[part] = band_entries(a, g, queries[part], positions[k], part);
        EACH_LANE band[entries[lane / WIDTH][lane % WIDTH]] += w->scores[k].lane[lane];
    }
    ask_back(a, g, w, 1, turned(band_of(a, g)), g->n_distances, (Line *)band, w->distance_sums, g->first_distance);
}

static void segments_back(const Attention *a, const Group *g, const Workshop *w) {
    const long *segments = of_keys(a, g, a->keys.segments);
    Line same_and_other[2] = {0}, run = {0};
    for (long k = 0; k < g->n_keys; k++) {
        EACH_PART run.part[part] += w->scores[k].part[part];
        if (k + 1 < g->n_keys && segments[k + 1] == segments[k]) continue;
        EACH_LANE same_and_other[g->segments[lane] != segments[k]].lane[lane] += run.lane[lane];
        run = (Line){0};
    }
    ask_back(a, g, w, 2, turned(segment_keys_of(a, g)), 2, same_and_other, w->segment_sums, 0);
}

static void group_back(const Attention *a, const Gradients *grads, const Group *g, const Workshop *w) {
    long width = a->head_width, n_keys = g->n_keys;
    Line scale = weigh(a, g, &w->workspace), *weights = w->workspace.scores, *kept = w->kept, *scores = w->scores;
    float boost = 1 / (1 - a->rate);
    for (long k = 0; k < n_keys; k++) {
        EACH_PART weights[k].part[part] *= scale.part[part];
        EACH_PART kept[k].part[part] = weights[k].part[part] * boost;
    }
    if (a->rate) drop(a, g, kept);

    // Lanes that are left over get a gradient of 0 here, and so add nothing to any sum.
    pack(at_queries(a, g, grads->result), g->n_queries, width, w->term);
    add_outer(w->value_sums, g->first_key, kept, n_keys, w->term, width);
    multiply((Matrix){rows_from(w->value, g->first_key).data, width, 1}, n_keys, w->term, width, scores, 0);
    // Through the softmax it is w ⊙ g − w Σ(w ⊙ g), with dropout as part of g.
    Floats total[PARTS] = {0};
    for (long k = 0; k < n_keys; k++) EACH_PART total[part] += scores[k].part[part] *= kept[k].part[part];
    for (long k = 0; k < n_keys; k++) EACH_PART scores[k].part[part] -= weights[k].part[part] * total[part];

    memset(w->query, 0, width * sizeof(Line));
    Matrix key_HK = {w->key_HK.data + g->first_key, w->key_HK.stride, 1};
    ask_back(a, g, w, 0, key_HK, n_keys, scores, w->key_sums, g->first_key);
    if (g->n_distances) distances_back(a, g, w);
    if (has_segments(a)) segments_back(a, g, w);
    unpack(w->query, width, at_queries(a, g, grads->query), g->n_queries);
}

static long sums_lines(const Attention *a) {
    return parts(a->head_width, LANES) * (2 * a->n_keys + 2 * a->max_distance + 1 + 2) + 3 * a->head_width;
}

static Workshop take_workshop(const Attention *a, long row, long head, Line *memory) {
    long n_keys = a->n_keys, width = a->head_width, copy = copy_lines(n_keys, width), strips = parts(width, LANES);
    Workshop w = {take_workspace(a, &memory)};
    w.workspace.key = copied(head_of(a->key, a->key_strides, row, head), n_keys, width, take(&memory, copy));
    w.key_HK = copied_turned(w.workspace.key, n_keys, width, take(&memory, copy));
    w.value = copied(head_of(a->value, a->value_strides, row, head), n_keys, width, take(&memory, copy));
    w.kept = take(&memory, n_keys), w.scores = take(&memory, n_keys);
    w.query = take(&memory, width), w.term = take(&memory, width);
    memset(memory, 0, sums_lines(a) * sizeof(Line));
    w.key_sums = (Sums){take(&memory, strips * n_keys), n_keys};
    w.value_sums = (Sums){take(&memory, strips * n_keys), n_keys};
    w.distance_sums = (Sums){take(&memory, strips * (2 * a->max_distance + 1)), 2 * a->max_distance + 1};
    w.segment_sums = (Sums){take(&memory, strips * 2), 2};
    w.biases = take(&memory, 3 * width);
    return w;
}

static void head_back(const Attention *a, const Gradients *grads, long row, long head, Line *memory) {
    Workshop w = take_workshop(a, row, head, memory);
    for (long query = 0; query < a->n_queries; query += LANES) {
        Group group = group_at(a, row, head, query);
        group_back(a, grads, &group, &w);
    }
    long width = a->head_width, stride = a->n_heads * width, start = (row * a->n_heads + head) * width;
    write_out(w.key_sums, width, grads->key + row * a->n_keys * stride + head * width, stride);
    write_out(w.value_sums, width, grads->value + row * a->n_keys * stride + head * width, stride);
    if (!a->position_bias) return;
    write_out(w.distance_sums, width, grads->distance_key + start * w.distance_sums.n_rows, width);
    write_out(w.segment_sums, width, grads->segment_keys + start * 2, width);
    for (long i = 0; i < 3 * width; i++) {
        Floats total = {0};
        EACH_PART total += w.biases[i].part[part];
        grads->biases[start * 3 + i] = sum_of(total);
    }
}

// False if there was no memory for the threads' scratch space.
int attend_back(const Attention *a, const Gradients *grads, int n_threads) {
    long width = a->head_width, n_keys = a->n_keys;
    long lines = workspace_lines(a) + 3 * copy_lines(n_keys, width) + 2 * n_keys + 2 * width + sums_lines(a);
    Line *memory = aligned_alloc(sizeof(Line), n_threads * lines * sizeof(Line));
    if (!memory) return false;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(n_threads)
    for (long row = 0; row < a->n_rows; row++)
        for (long head = 0; head < a->n_heads; head++)
            head_back(a, grads, row, head, memory + omp_get_thread_num() * lines);
    free(memory);
    return true;
}
