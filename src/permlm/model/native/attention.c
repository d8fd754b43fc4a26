// `Attention.terms` and `attend_plain` without dropout, for a group of 16 queries of one head at a time.
//
// The queries lie along the lanes, so a softmax over the keys is a loop over lines. A group meets only the keys that
// one of its queries sees and the distances that they span, and its scores never leave the cache.

#include <float.h>
#include <limits.h>

#include "panel.h"

#define TASK_QUERIES 128
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

// Entry [b][n][i][h] lies at b * row + n * head + i * token + h.
typedef struct {
    long row, head, token;
} Strides;

// Each is contiguous, [B][tokens]. segments may be NULL.
typedef struct {
    const long *ranks, *positions, *segments;
} Places;

typedef struct {
    float *out;
    const float *query, *key, *value;
    // These are NULL with absolute positions. The biases are [N][H] each, and the segment keys [2][N][H].
    const float *distance_key, *content_bias, *position_bias, *segment_bias, *segment_keys;
    Places queries, keys;
    Strides out_strides, query_strides, key_strides, value_strides, distance_key_strides;
    long n_rows, n_heads, n_queries, n_keys, head_width, reach;
} Attention;

// One thread's working memory, with the keys [k][h] and the values [h][k] of the head that it is at.
typedef struct {
    Line *query, *panel, *band, *scores;
    Matrix key, value;
} Desk;

typedef struct {
    long row, head, first_query, n_queries;
    long ranks[LANES], positions[LANES], segments[LANES];  // lanes that are left over repeat the last query
    long first_key, n_keys;                                // from the first to the last that one of them sees
} Group;

typedef struct {
    long lowest, highest;
} Range;

// One head's entries [i][h], from token `first` on.
INLINE Matrix head_of(const float *data, Strides strides, long row, long head, long first) {
    return (Matrix){data + row * strides.row + head * strides.head + first * strides.token, strides.token, 1};
}

INLINE Range range_of(const long *values, long count) {
    Range range = {LONG_MAX, LONG_MIN};
    for (long i = 0; i < count; i++) range = (Range){min(range.lowest, values[i]), max(range.highest, values[i])};
    return range;
}

INLINE const long *of_keys(const Attention *a, const Group *g, const long *column) {
    return column + g->row * a->n_keys + g->first_key;
}

// Each of these keys times (q + bias) / √H.
static void ask(const Attention *a, const Group *g, const Desk *desk, const float *biases, Matrix keys, long n_keys,
                Line *scores) {
    float scale = 1 / sqrt(a->head_width);
    for (long h = 0; h < a->head_width; h++) {
        float bias = biases ? biases[g->head * a->head_width + h] : 0;
        EACH_HALF desk->panel[h].half[half] = (desk->query[h].half[half] + bias) * scale;
    }
    multiply((Matrix){keys.data, keys.stride, 1}, n_keys, desk->panel, a->head_width, scores, false);
}

static Group group_at(const Attention *a, long row, long head, long first_query) {
    Group g = {row, head, first_query, min(LANES, a->n_queries - first_query)};
    EACH_LANE {
        long query = row * a->n_queries + first_query + min(lane, g.n_queries - 1);
        g.ranks[lane] = a->queries.ranks[query];
        g.positions[lane] = a->queries.positions[query];
        g.segments[lane] = a->queries.segments ? a->queries.segments[query] : 0;
    }
    const long *ranks = of_keys(a, &g, a->keys.ranks);
    long highest = range_of(g.ranks, LANES).highest, end = a->n_keys;
    while (end > 0 && ranks[end - 1] > highest) end--;
    while (g.first_key < end && ranks[g.first_key] > highest) g.first_key++;
    g.n_keys = end - g.first_key;
    return g;
}

INLINE long sinusoid_index(long distance, long reach) { return reach - max(-reach, min(distance, reach)); }

// Lane j of the line that lies j above `start`: the authors' relative shift.
INLINE Floats diagonal(const Line *start, int half) {
    Floats x[8];
    for (int j = 0; j < 8; j++) x[j] = start[-8 * half - j].half[half];
    for (int j = 0; j < 8; j += 2) x[j] = _mm256_blend_ps(x[j], x[j + 1], 0b10101010);
    for (int j = 0; j < 8; j += 4) x[j] = _mm256_blend_ps(x[j], x[j + 2], 0b11001100);
    return _mm256_blend_ps(x[0], x[4], 0b11110000);
}

static void add_distance_scores(const Attention *a, const Group *g, const Desk *desk) {
    const long *positions = of_keys(a, g, a->keys.positions), reach = a->reach, n_keys = g->n_keys;
    Range queries = range_of(g->positions, LANES), keys = range_of(positions, n_keys);
    long first = sinusoid_index(queries.highest - keys.lowest, reach);
    long last = sinusoid_index(queries.lowest - keys.highest, reach);
    Matrix distance_key = head_of(a->distance_key, a->distance_key_strides, 0, g->head, first);
    Line *restrict band = desk->band, *restrict scores = desk->scores;
    ask(a, g, desk, a->position_bias, distance_key, last - first + 1, band);

    bool in_a_row = true;
    EACH_LANE in_a_row &= g->positions[lane] == queries.lowest + lane;
    for (long k = 0; k < n_keys; k++) {
        long distance = queries.lowest - positions[k];
        if (in_a_row && distance >= -reach && distance + LANES - 1 <= reach) {
            EACH_HALF scores[k].half[half] += diagonal(band + (reach - distance - first), half);
            continue;
        }
        for (int lane = 0; lane < g->n_queries; lane++)
            scores[k].lane[lane] += band[sinusoid_index(g->positions[lane] - positions[k], reach) - first].lane[lane];
    }
}

static void add_segment_scores(const Attention *a, const Group *g, const Desk *desk) {
    const long *segments = of_keys(a, g, a->keys.segments);
    Matrix segment_keys = {a->segment_keys + g->head * a->head_width, a->n_heads * a->head_width, 1};
    Line same_and_other[2], to_add = {0};
    ask(a, g, desk, a->segment_bias, segment_keys, 2, same_and_other);
    for (long k = 0; k < g->n_keys; k++) {
        if (k == 0 || segments[k] != segments[k - 1])
            EACH_LANE to_add.lane[lane] = same_and_other[g->segments[lane] != segments[k]].lane[lane];
        EACH_HALF desk->scores[k].half[half] += to_add.half[half];
    }
}

static void hide_later_keys(const Attention *a, const Group *g, Line *scores) {
    const long *ranks = of_keys(a, g, a->keys.ranks), lowest = range_of(g->ranks, LANES).lowest;
    for (long k = 0; k < g->n_keys; k++)
        if (ranks[k] > lowest)
            EACH_LANE scores[k].lane[lane] = ranks[k] <= g->ranks[lane] ? scores[k].lane[lane] : -INFINITY;
}

// Turns the scores into weights, which still have to be multiplied by what is returned: 0 if a query sees nothing.
static Line softmax(Line *scores, long n_keys) {
    Floats highest[2] = {_mm256_set1_ps(-FLT_MAX), _mm256_set1_ps(-FLT_MAX)}, total[2] = {0};
    for (long k = 0; k < n_keys; k++) EACH_HALF highest[half] = _mm256_max_ps(highest[half], scores[k].half[half]);
#pragma GCC unroll 2
    for (long k = 0; k < n_keys; k++)
        EACH_HALF total[half] += scores[k].half[half] = exponential(scores[k].half[half] - highest[half]);
    Line scale;
    EACH_HALF scale.half[half] = zero_where(total[half] == 0, 1 / total[half]);
    return scale;
}

static void attend_group(const Attention *a, const Group *g, const Desk *desk) {
    long width = a->head_width;
    Matrix key = {desk->key.data + g->first_key * desk->key.stride, desk->key.stride, 1}, value = desk->value;
    value.data += g->first_key * value.step;
    Matrix query = head_of(a->query, a->query_strides, g->row, g->head, g->first_query);
    Matrix out = head_of(a->out, a->out_strides, g->row, g->head, g->first_query);

    pack(query.data, query.stride, g->n_queries, width, desk->query);
    ask(a, g, desk, a->content_bias, key, g->n_keys, desk->scores);
    if (a->position_bias && g->n_keys) add_distance_scores(a, g, desk);
    if (a->segment_bias && a->queries.segments && a->keys.segments) add_segment_scores(a, g, desk);
    hide_later_keys(a, g, desk->scores);
    Line scale = softmax(desk->scores, g->n_keys);
    multiply(value, width, desk->scores, g->n_keys, desk->panel, false);
    for (long h = 0; h < width; h++) EACH_HALF desk->panel[h].half[half] *= scale.half[half];
    transpose((float *)desk->panel, LANES, width, g->n_queries, (float *)out.data, out.stride);
}

// Where several groups will read a head's keys and values, those are first copied out from among the other heads'.
static void turn_to_head(const Attention *a, long row, long head, Desk *desk, float *room, long value_stride) {
    Matrix key = head_of(a->key, a->key_strides, row, head, 0);
    Matrix value = head_of(a->value, a->value_strides, row, head, 0);
    desk->key = key;
    desk->value = (Matrix){value.data, 1, value.stride};
    if (a->n_queries <= LANES) return;
    long width = a->head_width, n_keys = a->n_keys;
    float *value_room = room + n_keys * width;
    for (long k = 0; k < n_keys; k++) memcpy(room + k * width, key.data + k * key.stride, width * sizeof(float));
    for (long k = 0; k < n_keys; k += LANES) {
        const float *rows = value.data + k * value.stride;
        transpose(rows, value.stride, min(LANES, n_keys - k), width, value_room + k, value_stride);
    }
    desk->key = (Matrix){room, width, 1};
    desk->value = (Matrix){value_room, value_stride, 1};
}

// False if there was no memory for the desks.
int attend(const Attention *a, int n_threads) {
    // An odd number of lines for each row of values, or the rows would compete for the same places in the cache.
    long value_lines = parts(a->n_keys, LANES) | 1, band_lines = 2 * a->reach + 1;
    long desk_lines = 2 * a->head_width + band_lines + a->n_keys + 2 * a->head_width * value_lines;
    Line *memory = aligned_alloc(sizeof(Line), n_threads * desk_lines * sizeof(Line));
    if (!memory) return false;

#pragma omp parallel num_threads(n_threads)
    {
        Desk desk = {.query = memory + omp_get_thread_num() * desk_lines};
        desk.panel = desk.query + a->head_width;
        desk.band = desk.panel + a->head_width;
        desk.scores = desk.band + band_lines;
        long on_desk = -1;
#pragma omp for collapse(3) schedule(guided) nowait
        for (long row = 0; row < a->n_rows; row++) {
            for (long head = 0; head < a->n_heads; head++) {
                for (long start = 0; start < a->n_queries; start += TASK_QUERIES) {
                    if (on_desk != row * a->n_heads + head)
                        turn_to_head(a, row, head, &desk, (float *)(desk.scores + a->n_keys), value_lines * LANES);
                    on_desk = row * a->n_heads + head;
                    for (long query = start; query < min(start + TASK_QUERIES, a->n_queries); query += LANES) {
                        Group group = group_at(a, row, head, query);
                        attend_group(a, &group, &desk);
                    }
                }
            }
        }
    }
    free(memory);
    return true;
}
