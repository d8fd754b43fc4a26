// Attention's forward pass.

#include "scores.h"

#define TASK_QUERIES 128
#define FEW_QUERIES 3  // as in decoding. They would leave most lanes of a group empty

// One query by plain dot products. `room` takes its scores, and three times its width.
static void attend_alone(const Attention *a, long row, long head, long query, Line *room, float *restrict result) {
    long width = a->head_width, n_keys = a->n_keys, n_lines = parts(n_keys, LANES), own = row * a->n_queries + query;
    float *restrict scores = (float *)room, *asking = (float *)(room + n_lines), scale = 1 / sqrt(width);
    const float *biases[] = {a->content_bias, a->position_bias, a->segment_bias};
    const float *q = rows_from(head_of(a->query, a->query_strides, row, head), query).data;
    for (int term = 0; term < (a->position_bias ? 3 : 1); term++)
        for (long h = 0; h < width; h++)
            asking[term * width + h] = (q[h] + (biases[term] ? biases[term][head * width + h] : 0)) * scale;
    float of_segment[2];
    for (int other = 0; other < 2 && has_segments(a); other++)
        of_segment[other] = dot(asking + 2 * width, a->segment_keys + (other * a->n_heads + head) * width, width);

    Matrix key = head_of(a->key, a->key_strides, row, head / a->n_sharing);
    long rank = a->queries.ranks[own], position = a->queries.positions[own];
    for (long k = 0, at = row * n_keys; k < n_lines * LANES; k++, at++) {
        scores[k] = -INFINITY;
        if (k >= n_keys || !may_see(a, rank, (Range){position, position}, a->keys.ranks[at], a->keys.positions[at]))
            continue;
        scores[k] = dot(asking, rows_from(key, k).data, width);
        if (!a->position_bias) continue;
        long line = sinusoid_index(position - a->keys.positions[at], a->max_distance);
        Matrix distance_key = head_of(a->distance_key, a->distance_key_strides, 0, head);
        scores[k] += dot(asking + width, rows_from(distance_key, line).data, width);
        if (has_segments(a)) scores[k] += of_segment[a->queries.segments[own] != a->keys.segments[at]];
    }
    Floats highest = all_equal(-FLT_MAX), totals = {0};
    for (long i = 0; i < n_lines; i++) EACH_PART highest = larger(highest, room[i].part[part]);
    highest = all_equal(largest_of(highest));
    for (long i = 0; i < n_lines; i++) EACH_PART totals += room[i].part[part] = exponential(room[i].part[part] - highest);

    Matrix value = head_of(a->value, a->value_strides, row, head / a->n_sharing);
    float total = sum_of(totals), share = total == 0 ? 0 : 1 / total;
    long h = 0;
    for (; h + 4 * WIDTH <= width; h += 4 * WIDTH) {
        Floats sums[4] = {0};
        for (long k = 0; k < n_keys; k++)
            for (int i = 0; i < 4; i++) sums[i] += scores[k] * load(rows_from(value, k).data + h + i * WIDTH);
        for (int i = 0; i < 4; i++) *(Floats *)(result + h + i * WIDTH) = sums[i] * share;
    }
    memset(result + h, 0, (width - h) * sizeof(float));
    for (long k = 0; k < n_keys && h < width; k++)
        for (long i = h; i < width; i++) result[i] += scores[k] * share * rows_from(value, k).data[i];
}

static void attend_group(const Attention *a, const Group *g, const Workspace *workspace, Matrix value_HK,
                         float *result) {
    Line scale = weigh(a, g, workspace);
    if (a->rate) drop(a, g, workspace->scores);
    value_HK.data += g->first_key * value_HK.step;
    multiply(value_HK, a->head_width, workspace->scores, g->n_keys, workspace->panel, 0);
    EACH_PART scale.part[part] /= (float)(1 - a->rate);
    for (long h = 0; h < a->head_width; h++) EACH_PART workspace->panel[h].part[part] *= scale.part[part];
    unpack(workspace->panel, a->head_width, at_queries(a, g, result), g->n_queries);
}

// `*result` is [B][Q][N][H]. False if there was no memory for the workspaces.
int attend(const Attention *a, float *const *result, int n_threads) {
    long n_keys = a->n_keys, width = a->head_width, copy = copy_lines(n_keys, width);
    long lines = workspace_lines(a) + 2 * copy;
    Line *memory = aligned_alloc(sizeof(Line), n_threads * lines * sizeof(Line));
    if (!memory) return false;

#pragma omp parallel num_threads(n_threads)
    {
        Line *own = memory + omp_get_thread_num() * lines, *key_room = take(&own, copy), *value_room = take(&own, copy);
        Workspace workspace = take_workspace(a, &own);
        Matrix value_HK = {0};
        long on_workspace = -1;
#pragma omp for collapse(3) schedule(guided) nowait
        for (long row = 0; row < a->n_rows; row++) {
            for (long head = 0; head < a->n_heads; head++) {
                for (long start = 0; start < a->n_queries; start += TASK_QUERIES) {
                    if (a->n_queries <= FEW_QUERIES && !a->rate) {
                        for (long query = 0; query < a->n_queries; query++) {
                            float *out = *result + ((row * a->n_queries + query) * a->n_heads + head) * width;
                            attend_alone(a, row, head, query, key_room, out);
                        }
                        continue;
                    }
                    if (on_workspace != row * a->n_heads + head) {
                        on_workspace = row * a->n_heads + head;
                        Matrix key = head_of(a->key, a->key_strides, row, head / a->n_sharing);
                        Matrix value = head_of(a->value, a->value_strides, row, head / a->n_sharing);
                        bool read_once = a->n_queries <= LANES;
                        workspace.key = read_once ? key : copied(key, n_keys, width, key_room);
                        value_HK = read_once ? turned(value) : copied_turned(value, n_keys, width, value_room);
                    }
                    for (long query = start; query < min(start + TASK_QUERIES, a->n_queries); query += LANES) {
                        Group group = group_at(a, row, head, query);
                        attend_group(a, &group, &workspace, value_HK, *result);
                    }
                }
            }
        }
    }
    free(memory);
    return true;
}
