// The attention weights of a group of 16 queries of one head, as in `Attention.scores` and `Attention.attend`.
//
// The queries lie along the lanes, so a softmax over the keys is a loop over lines. A group meets only the keys that
// one of its queries sees and the distances that they span, and its scores never leave the cache.

#pragma once

#include <float.h>
#include <limits.h>

#include "panel.h"

#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

// Entry [b][n][i][h] lies at b * row + n * head + i * token + h.
typedef struct {
    long row, head, token;
} Strides;

// Each is contiguous, [B][tokens]. segments may be NULL.
typedef struct {
    const long *ranks, *positions, *segments;
} TokenIndex;

typedef struct {
    const float *query, *key, *value;
    // These five are NULL with absolute positions.
    const float *distance_key;
    const float *content_bias, *position_bias, *segment_bias;  // contiguous, [N][H]
    const float *segment_keys;                                 // contiguous, [2][N][H]
    TokenIndex queries, keys;
    Strides query_strides, key_strides, value_strides, distance_key_strides;
    long n_rows, n_heads, n_queries, n_keys, head_width, max_distance, seed;
    long window;     // the longest distance that is seen, or -1 for any
    long n_sharing;  // query heads for each key and value head. The backward pass needs 1
    double rate;  // of dropout
} Attention;

typedef struct {
    long row, head, first_query, n_queries;
    long ranks[LANES], positions[LANES], segments[LANES];  // lanes that are left over repeat the last query
    long first_key, n_keys;                                // from the first to the last that one of them sees
    long first_distance, n_distances;                      // the band: the rows of R W_r that they meet
} Group;

// One thread's working memory, and the keys of the head that it is at.
typedef struct {
    Line *query, *panel, *band, *scores;
    Matrix key;
} Workspace;

typedef struct {
    long lowest, highest;
} Range;

INLINE Line *take(Line **memory, long n_lines) { return (*memory += n_lines) - n_lines; }
INLINE long workspace_lines(const Attention *a) { return 2 * a->head_width + 2 * a->max_distance + 1 + a->n_keys; }

INLINE Workspace take_workspace(const Attention *a, Line **memory) {
    Line *query = take(memory, a->head_width), *panel = take(memory, a->head_width);
    Line *band = take(memory, 2 * a->max_distance + 1);
    return (Workspace){query, panel, band, take(memory, a->n_keys)};
}

// One head's entries [i][h].
INLINE Matrix head_of(const float *data, Strides strides, long row, long head) {
    return (Matrix){data + row * strides.row + head * strides.head, strides.token, 1};
}

// The group's entries [i][h] of a contiguous [B][Q][N][H].
INLINE Matrix at_queries(const Attention *a, const Group *g, const float *data) {
    long stride = a->n_heads * a->head_width;
    return (Matrix){data + (g->row * a->n_queries + g->first_query) * stride + g->head * a->head_width, stride, 1};
}

INLINE const long *of_keys(const Attention *a, const Group *g, const long *column) {
    return column + g->row * a->n_keys + g->first_key;
}

INLINE Matrix band_of(const Attention *a, const Group *g) {
    return rows_from(head_of(a->distance_key, a->distance_key_strides, 0, g->head), g->first_distance);
}

INLINE Matrix segment_keys_of(const Attention *a, const Group *g) {
    return (Matrix){a->segment_keys + g->head * a->head_width, a->n_heads * a->head_width, 1};
}

INLINE bool has_segments(const Attention *a) { return a->segment_bias && a->queries.segments && a->keys.segments; }
INLINE long sinusoid_index(long distance, long max_distance) {
    return max_distance - max(-max_distance, min(distance, max_distance));
}

INLINE Range range_of(const long *values, long count) {
    Range range = {LONG_MAX, LONG_MIN};
    for (long i = 0; i < count; i++) range = (Range){min(range.lowest, values[i]), max(range.highest, values[i])};
    return range;
}

INLINE bool may_see(const Attention *a, long rank, Range positions, long key_rank, long key_position) {
    bool is_near = key_position >= positions.lowest - a->window && key_position <= positions.highest + a->window;
    return key_rank <= rank && (a->window < 0 || is_near);
}

static Group group_at(const Attention *a, long row, long head, long first_query) {
    Group g = {row, head, first_query, min(LANES, a->n_queries - first_query)};
    EACH_LANE {
        long query = row * a->n_queries + first_query + min(lane, g.n_queries - 1);
        g.ranks[lane] = a->queries.ranks[query];
        g.positions[lane] = a->queries.positions[query];
        g.segments[lane] = a->queries.segments ? a->queries.segments[query] : 0;
    }
    const long *ranks = of_keys(a, &g, a->keys.ranks), *positions = of_keys(a, &g, a->keys.positions);
    long highest = range_of(g.ranks, LANES).highest, end = a->n_keys;
    Range queries = range_of(g.positions, LANES);
    while (end > 0 && !may_see(a, highest, queries, ranks[end - 1], positions[end - 1])) end--;
    while (g.first_key < end && !may_see(a, highest, queries, ranks[g.first_key], positions[g.first_key])) g.first_key++;
    g.n_keys = end - g.first_key;
    if (a->position_bias && g.n_keys) {
        Range keys = range_of(positions + g.first_key, g.n_keys);
        g.first_distance = sinusoid_index(queries.highest - keys.lowest, a->max_distance);
        g.n_distances = sinusoid_index(queries.lowest - keys.highest, a->max_distance) - g.first_distance + 1;
    }
    return g;
}

// Puts (q + bias) / √H into the workspace's panel.
INLINE void put_asking(const Attention *a, const Group *g, const Workspace *workspace, const float *biases) {
    float scale = 1 / sqrt(a->head_width);
    for (long h = 0; h < a->head_width; h++) {
        float bias = biases ? biases[g->head * a->head_width + h] : 0;
        EACH_PART workspace->panel[h].part[part] = (workspace->query[h].part[part] + bias) * scale;
    }
}

// Each of these keys times (q + bias) / √H.
static void ask(const Attention *a, const Group *g, const Workspace *workspace, const float *biases, Matrix keys,
                long n_keys, Line *scores) {
    put_asking(a, g, workspace, biases);
    multiply((Matrix){keys.data, keys.stride, 1}, n_keys, workspace->panel, a->head_width, scores, 0);
}

// For one vector of queries and a key at `position`, where the band holds their scores, counted in numbers.
INLINE Ints band_entries(const Attention *a, const Group *g, Ints query_positions, long position, int part) {
    Ints line = (int)(a->max_distance - g->first_distance + position) - query_positions;
    Ints last = (int)g->n_distances - 1 + (Ints){0};
    return (either(line > last, last, line) & (line > 0)) * LANES + LANE_NUMBERS + WIDTH * part;
}

// Lane j of the line that lies j steps from `start`: the authors' relative shift.
INLINE Floats diagonal(const Line *start, long stride, int part) {
    Floats x[WIDTH];
#pragma GCC unroll 16
    for (int j = 0; j < WIDTH; j++) x[j] = start[stride * (WIDTH * part + j)].part[part];
    EACH_EXCHANGE {
#pragma GCC unroll 8
        for (int j = 0; j < step; j++)
            x[j] = __builtin_shuffle(x[j], x[j + step], LANE_NUMBERS + (((LANE_NUMBERS & step) != 0) & WIDTH));
    }
    return x[0];
}

static void add_distance_scores(const Attention *a, const Group *g, const Workspace *workspace) {
    Line *restrict band = workspace->band, *restrict scores = workspace->scores;
    ask(a, g, workspace, a->position_bias, band_of(a, g), g->n_distances, band);
    const long *positions = of_keys(a, g, a->keys.positions), max_distance = a->max_distance;
    bool in_a_row = true, reversed = true;
    Ints queries[PARTS];
    EACH_LANE {
        in_a_row &= g->positions[lane] == g->positions[0] + lane;
        reversed &= g->positions[lane] == g->positions[0] - lane;
        queries[lane / WIDTH][lane % WIDTH] = g->positions[lane];
    }
    for (long k = 0; k < g->n_keys; k++) {
        long distance = g->positions[0] - positions[k], line = max_distance - distance - g->first_distance;
        bool unclamped = labs(distance) <= max_distance && labs(g->positions[LANES - 1] - positions[k]) <= max_distance;
        EACH_PART {
            if (unclamped && in_a_row) scores[k].part[part] += diagonal(band + line, -1, part);
            else if (unclamped && reversed) scores[k].part[part] += diagonal(band + line, 1, part);
            else scores[k].part[part] += gather((float *)band, band_entries(a, g, queries[part], positions[k], part));
        }
    }
}

static void add_segment_scores(const Attention *a, const Group *g, const Workspace *workspace) {
    const long *segments = of_keys(a, g, a->keys.segments);
    Line same_and_other[2], to_add = {0};
    ask(a, g, workspace, a->segment_bias, segment_keys_of(a, g), 2, same_and_other);
    for (long k = 0; k < g->n_keys; k++) {
        if (k == 0 || segments[k] != segments[k - 1])
            EACH_LANE to_add.lane[lane] = same_and_other[g->segments[lane] != segments[k]].lane[lane];
        EACH_PART workspace->scores[k].part[part] += to_add.part[part];
    }
}

static void hide_later_keys(const Attention *a, const Group *g, Line *restrict scores) {
    const long *ranks = of_keys(a, g, a->keys.ranks), lowest = range_of(g->ranks, LANES).lowest;
    for (long k = 0; k < g->n_keys; k++)
        if (ranks[k] > lowest)
#pragma omp simd
            EACH_LANE scores[k].lane[lane] = ranks[k] <= g->ranks[lane] ? scores[k].lane[lane] : -INFINITY;
}

static void hide_far_keys(const Attention *a, const Group *g, Line *restrict scores) {
    const long *positions = of_keys(a, g, a->keys.positions), window = a->window;
    for (long k = 0; k < g->n_keys; k++)
#pragma omp simd
        EACH_LANE scores[k].lane[lane] = labs(g->positions[lane] - positions[k]) <= window ? scores[k].lane[lane] : -INFINITY;
}

// Leaves the weights in `scores`. They still have to be multiplied by what is returned, which is 0 for a query
// that sees nothing.
static Line weigh(const Attention *a, const Group *g, const Workspace *workspace) {
    Line *scores = workspace->scores, scale;
    Matrix query = rows_from(head_of(a->query, a->query_strides, g->row, g->head), g->first_query);
    pack(query, g->n_queries, a->head_width, workspace->query);
    ask(a, g, workspace, a->content_bias, rows_from(workspace->key, g->first_key), g->n_keys, scores);
    if (g->n_distances) add_distance_scores(a, g, workspace);
    if (has_segments(a)) add_segment_scores(a, g, workspace);
    hide_later_keys(a, g, scores);
    if (a->window >= 0) hide_far_keys(a, g, scores);

    Floats highest[PARTS], total[PARTS] = {0};
    EACH_PART highest[part] = all_equal(-FLT_MAX);
    long n_keys = g->n_keys;
    for (long k = 0; k < n_keys; k++) EACH_PART highest[part] = larger(highest[part], scores[k].part[part]);
#pragma GCC unroll 2
    for (long k = 0; k < n_keys; k++)
        EACH_PART total[part] += scores[k].part[part] = exponential(scores[k].part[part] - highest[part]);
    EACH_PART scale.part[part] = zero_where(total[part] == 0, 1 / total[part]);
    return scale;
}

// MurmurHash3's last step.
INLINE Bits scrambled(Bits x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

// Dropout. A hash of the seed and each weight's index picks those to zero, so the backward pass needs no stored mask.
static void drop(const Attention *a, const Group *g, Line *weights) {
    const Bits lanes = (Bits)LANE_NUMBERS;
    uint32_t query = (g->row * a->n_heads + g->head) * a->n_queries + g->first_query;
    uint32_t threshold = a->rate * 0x1p32, golden = 0x9e3779b9;
    EACH_PART {
        Bits start = scrambled(scrambled(lanes + (query + WIDTH * part) + (uint32_t)a->seed) + (uint32_t)(a->seed >> 32));
        for (long k = 0, n_keys = g->n_keys, first = g->first_key; k < n_keys; k++) {
            Bits noise = scrambled(start + golden * (uint32_t)(first + k));
            weights[k].part[part] = zero_where(noise < threshold, weights[k].part[part]);
        }
    }
}
