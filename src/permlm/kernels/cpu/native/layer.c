// `Layer.forward` for inference, in one call. A decoding step would otherwise spend more time in Python than in its
// products. The tokens are packed into one matrix, so that padding costs nothing outside attention.

#include "dense.h"
#include "scores.h"

typedef struct {
    Weights query, key, value, output, expand, gate, contract;
    Norm attention_norm, output_norm, query_norm, key_norm;
    long norm_first, activation;
} Layer;

// The tokens that are worked on: first the content stream's, and then the query stream's.
typedef struct {
    const long *rows, *columns;  // of each: a column of `content`, or of `x`
    const float *query_turns, *key_turns;  // [2][B][Q or T][H]; NULL without rotary positions
    long n_content, n_all, first_query;    // the last layer leaves out the content stream's queries
    long n_new;                            // T
} Packing;

typedef struct {
    const float *x, *content;  // [B][Q][D] and [B][T][D]
    float *out;                // [B][Q][D]
} States;

// One packed token's heads, normalised and turned, each to its place among the queries, keys or values.
static void place_heads(float *from, long n_heads, long width, const Norm *norm, const float *cosines, long to_sines,
                        float *to, long head_stride) {
    for (long head = 0; head < n_heads; head++, from += width, to += head_stride) {
        if (norm && norm->weight) normalise(norm, from, from);
        if (!cosines) memcpy(to, from, width * sizeof(float));
        for (long h = 0, half = width / 2; cosines && h < half; h++) {
            to[h] = from[h] * cosines[h] + from[half + h] * cosines[to_sines + h];
            to[half + h] = from[half + h] * cosines[half + h] + from[h] * cosines[to_sines + half + h];
        }
    }
}

INLINE int project(const Weights *w, const float *x, long n_rows, float *out, int n_threads) {
    return dense(&(Dense){x, out, w->depth, w->n_out, n_rows}, w, n_threads);
}

#define PRAGMA(text) _Pragma(#text)
#define EACH_TOKEN(first, stop)                                                                            \
    PRAGMA(omp parallel for num_threads(n_threads) if ((stop - first) * l->query.depth > WORTH_THREADS)) \
    for (long i = first; i < stop; i++)

// From the packed tokens in `input` to their update, which replaces them. The new keys and values go into the last T
// places of `a`'s.
static int attention_block(const Layer *l, const Packing *p, Attention a, float *input, float *room, int n_threads) {
    long width = a.head_width, inner = l->query.n_out, shared = l->key.n_out, first = p->first_query;
    long n_slots = a.n_rows * a.n_queries, n_asking = p->n_all - first, n_old = a.n_keys - p->n_new;
    float *packed = room, *padded = packed + max(n_slots * inner, p->n_content * 2 * shared), *result = padded + n_slots * inner;
    float *keys = packed, *values = keys + p->n_content * shared, *asking = input + first * l->query.depth;

    if (!project(&l->key, input, p->n_content, keys, n_threads)) return false;
    if (!project(&l->value, input, p->n_content, values, n_threads)) return false;
    EACH_TOKEN(0, p->n_content) {
        long row = p->rows[i], column = p->columns[i], n_heads = shared / width;
        long at = row * a.key_strides.row + (n_old + column) * a.key_strides.token, n_turns = a.n_rows * p->n_new * width;
        const float *turns = p->key_turns ? p->key_turns + (row * p->n_new + column) * width : NULL;
        place_heads(keys + i * shared, n_heads, width, &l->key_norm, turns, n_turns, (float *)a.key + at, a.key_strides.head);
        place_heads(values + i * shared, n_heads, width, NULL, NULL, 0, (float *)a.value + at, a.key_strides.head);
    }

    if (!project(&l->query, asking, n_asking, packed, n_threads)) return false;
    if (n_asking < n_slots) memset(padded, 0, n_slots * inner * sizeof(float));
    EACH_TOKEN(first, p->n_all) {
        long slot = p->rows[i] * a.n_queries + p->columns[i];
        const float *turns = p->query_turns ? p->query_turns + slot * width : NULL;
        place_heads(packed + (i - first) * inner, a.n_heads, width, &l->query_norm, turns, n_slots * width,
                    padded + slot * inner, width);
    }
    a.query = padded, a.query_strides = (Strides){a.n_queries * inner, width, inner};
    if (!attend(&a, &result, n_threads)) return false;

    EACH_TOKEN(first, p->n_all) {
        long slot = p->rows[i] * a.n_queries + p->columns[i];
        memcpy(packed + (i - first) * inner, result + slot * inner, inner * sizeof(float));
    }
    return project(&l->output, packed, n_asking, asking, n_threads);
}

// Rows that lie a multiple of 4 KB apart compete for the same places in the cache.
INLINE long hidden_stride(const Layer *l) { return l->expand.n_out + (l->expand.n_out % 1024 ? 0 : LANES); }

// The update replaces the input.
static int feed_forward(const Layer *l, float *input, long n_rows, float *hidden, int n_threads) {
    long width = l->expand.depth, stride = hidden_stride(l);
    Dense activated = {input, hidden, width, stride, n_rows, l->activation};
    return dense(&activated, l->gate.data ? &l->gate : &l->expand, n_threads) &&
           (!l->gate.data || dense(&(Dense){input, hidden, width, stride, n_rows, NONE, true}, &l->expand, n_threads)) &&
           dense(&(Dense){hidden, input, stride, width, n_rows}, &l->contract, n_threads);
}

// False if there was no memory.
int layer(const Layer *l, const Packing *p, const States *s, const Attention *a, int n_threads) {
    long width = l->query.depth, first = p->first_query, n_slots = a->n_rows * a->n_queries;
    long for_heads = 3 * n_slots * l->query.n_out + 2 * p->n_content * l->key.n_out;
    float *work = malloc((p->n_all * width + max(for_heads, n_slots * hidden_stride(l))) * sizeof(float));
    if (!work) return false;
    float *room = work + p->n_all * width;

    EACH_TOKEN(0, p->n_all) {
        const float *from = i < p->n_content ? s->content + p->rows[i] * p->n_new * width : s->x + p->rows[i] * a->n_queries * width;
        normalise(l->norm_first ? &l->attention_norm : &(Norm){.width = width}, from + p->columns[i] * width, work + i * width);
    }
    bool done = attention_block(l, p, *a, work, room, n_threads);
    EACH_TOKEN(first, p->n_all) {
        long at = (p->rows[i] * a->n_queries + p->columns[i]) * width;
        add(s->x + at, work + i * width, s->out + at, width);
        normalise(l->norm_first ? &l->output_norm : &l->attention_norm, s->out + at, work + i * width);
        if (!l->norm_first) memcpy(s->out + at, work + i * width, width * sizeof(float));
    }
    done = done && feed_forward(l, work + first * width, p->n_all - first, room, n_threads);
    EACH_TOKEN(first, p->n_all) {
        float *out = s->out + (p->rows[i] * a->n_queries + p->columns[i]) * width;
        add(out, work + i * width, out, width);
        if (!l->norm_first) normalise(&l->output_norm, out, out);
    }
    free(work);
    return done;
}
