// Attention's forward pass.

#include "scores.h"

#define TASK_QUERIES 128

static void attend_group(const Attention *a, const Group *g, const Workspace *workspace, Matrix value_HK,
                         float *result) {
    Line scale = weigh(a, g, workspace);
    if (a->rate) drop(a, g, workspace->scores);
    value_HK.data += g->first_key * value_HK.step;
    multiply(value_HK, a->head_width, workspace->scores, g->n_keys, workspace->panel, 0);
    EACH_HALF scale.half[half] /= (float)(1 - a->rate);
    for (long h = 0; h < a->head_width; h++) EACH_HALF workspace->panel[h].half[half] *= scale.half[half];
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
                    if (on_workspace != row * a->n_heads + head) {
                        on_workspace = row * a->n_heads + head;
                        Matrix key = head_of(a->key, a->key_strides, row, head);
                        Matrix value = head_of(a->value, a->value_strides, row, head);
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
