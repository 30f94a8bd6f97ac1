#include "attention.h"

#include <cmath>

namespace paceline {
namespace {

constexpr int kBlock = 96;       // queries that visit a page together...
constexpr int kMostGroup = 256;  // ...unless one token has more for a key head
constexpr size_t kMostSplitFloats = 4 << 20;

// The queries of some tokens that share one key head: [token][head of the group].
struct Block {
  const Span* span;
  int row;    // of the first token, in the pass
  int token;  // the same, in the cache
  int tokens, head;
  int first_page, pages;
  bool split;              // each page is a task with results of its own, so that few queries still use every thread
  size_t query, partials;  // offsets in scratch memory
};

struct Visits {
  std::vector<Block> blocks;
  std::vector<std::pair<int, int>> tasks;  // a block, and which of its pages if it is split
  size_t queries = 0, query_pages = 0, partial_floats = 0;
};

std::pair<int, int> visible(const AttentionShape& shape, const Span& span, int token) {
  return {shape.window ? std::max(0, token - shape.window + 1) : 0, span.causal ? token + 1 : span.past + span.size};
}

Visits plan(const AttentionShape& shape, const std::vector<Span>& spans, size_t partial_size, int threads) {
  Visits visits;
  const int group = shape.heads / shape.kv_heads, most = std::max(1, kBlock / group);
  int row = 0;
  for (auto& span : spans) {
    const int first_block = visits.blocks.size(), blocks = ceil_div(span.size, most);
    const int all_pages = ceil_div(span.past + span.size, kPage) - visible(shape, span, span.past).first / kPage;
    const bool split = threads > 1 && all_pages > 1 && (blocks == 1 || blocks * shape.kv_heads < 4 * threads) &&
                       visits.partial_floats + span.size * shape.heads * all_pages * partial_size <= kMostSplitFloats;
    for (int head = 0; head < shape.kv_heads; head++) {
      for (int done = 0; done < span.size; done += most) {
        int token = span.past + done, tokens = std::min(most, span.size - done);
        int first = visible(shape, span, token).first / kPage;
        int pages = ceil_div(visible(shape, span, token + tokens - 1).second, kPage) - first;
        if (!split) visits.tasks.emplace_back(visits.blocks.size(), 0);
        visits.blocks.push_back(
            {&span, row + done, token, tokens, head, first, pages, split, visits.queries, visits.partial_floats});
        visits.queries += tokens * group;
        visits.query_pages += size_t(tokens) * group * pages;
        visits.partial_floats += tokens * group * (split ? pages : 1) * partial_size;
      }
    }
    for (int page = 0; split && page < all_pages; page++)  // in the order of memory
      for (size_t i = first_block; i < visits.blocks.size(); i++)
        if (page < visits.blocks[i].pages) visits.tasks.emplace_back(i, page);
    row += span.size;
  }
  return visits;
}

void visit_pages(const Kernels& kernels, const AttentionShape& shape, const Block& block, int part, const byte* queries,
                 const float* query_steps, float* partials, byte* expanded) {
  const Cache& cache = *block.span->cache;
  const int group = shape.heads / shape.kv_heads, count = block.tokens * group, size = cache.width + kTail;
  partials += block.partials + size_t(part) * count * size;
  std::fill_n(partials, count * size, 0.0f);
  for (int i = 0; i < count; i++) partials[i * size + cache.width] = kNoPeak;
  const int first = block.first_page + part;
  for (int number = first; number < first + (block.split ? 1 : block.pages); number++) {
    int begins[kMostGroup], ends[kMostGroup];
    for (int i = 0; i < block.tokens; i++) {
      auto [begin, end] = visible(shape, *block.span, block.token + i);
      std::fill_n(begins + i * group, group, std::clamp(begin - number * kPage, 0, kPage));
      std::fill_n(ends + i * group, group, std::clamp(end - number * kPage, 0, kPage));
    }
    const auto [keys, values] = cache.plain_page(kernels, number, block.head, ends[count - 1], expanded);
    const byte* next = block.split ? cache.page(number, block.head + 1) : cache.page(number + 1, block.head);
    kernels.attend({keys, values, cache.steps(number, block.head), next, cache.width,
                    queries + block.query * 2 * cache.width, query_steps + block.query, begins, ends, count,
                    shape.scale * float(M_LOG2E), partials});
  }
}

}  // namespace

void turn(const float* turns, int pairs, bool interleaved, float* x) {
  auto turn_pair = [&](int i, float& first, float& second) {
    float a = first, b = second;
    first = a * turns[i] - b * turns[pairs + i];
    second = b * turns[i] + a * turns[pairs + i];
  };
  if (interleaved)
    for (int i = 0; i < pairs; i++) turn_pair(i, x[2 * i], x[2 * i + 1]);
  else
    for (int i = 0; i < pairs; i++) turn_pair(i, x[i], x[pairs + i]);
}

Heads::Heads(AttentionShape shape, std::optional<Norm> q_norm, std::optional<Norm> k_norm)
    : shape(shape), q_norm_(std::move(q_norm)), k_norm_(std::move(k_norm)) {
  require(shape.kv_heads > 0 && shape.heads % shape.kv_heads == 0 && shape.heads / shape.kv_heads <= kMostGroup &&
              shape.head_dim <= kMaxHead && shape.value_dim > 0 && shape.value_dim <= shape.head_dim &&
              2 * shape.pairs <= shape.head_dim && shape.scale > 0 && shape.window >= 0,
          "the attention's shape is not supported");
  for (auto* each : {&q_norm_, &k_norm_})
    require(!*each || int((*each)->weight.size()) == shape.head_dim, "a head's norm does not fit the head");
}

// One head's norm and RoPE.
void Heads::place(const Kernels& kernels, const float* x, const std::optional<Norm>& norm, const float* turns,
                  float* out) const {
  if (norm) norm->apply(kernels, x, out);
  else std::copy_n(x, shape.head_dim, out);
  turn(turns, shape.pairs, shape.interleaved, out);
}

void Heads::append(Device& device, const float* keys, size_t key_stride, const float* values, size_t value_stride,
                   const float* turns, const std::vector<Span>& spans) const {
  size_t rows = 0;
  for (auto& span : spans) span.cache->reserve(span.past + span.size), rows += span.size;
  device.each_row(shape.kv_heads, 4 * rows * shape.head_dim, [&](int head, int) {
    alignas(64) float key[kMaxHead], value[kMaxHead];
    for (float* x : {key, value}) std::fill(x + shape.value_dim, x + round_up(shape.head_dim, kStrip), 0.0f);
    size_t row = 0;
    for (auto& span : spans) {
      for (int i = 0; i < span.size; i++, row++) {
        place(device.kernels, keys + row * key_stride + head * shape.head_dim, k_norm_, turns + row * 2 * shape.pairs,
              key);
        std::copy_n(values + row * value_stride + head * shape.value_dim, shape.value_dim, value);
        span.cache->put(device.kernels, span.past + i, head, key, value);
      }
    }
  });
}

void Heads::attend(Device& device, const float* projected, size_t stride, const float* turns, const float* sinks,
                   const std::vector<Span>& spans, float* out) const {
  const Kernels& kernels = device.kernels;
  const int size = shape.head_dim, width = round_up(size, kStrip), group = shape.heads / shape.kv_heads;
  const size_t head_stride = size * (1 + shape.gated), partial_size = width + kTail;
  const Visits visits = plan(shape, spans, partial_size, device.pool.threads());
  byte* queries = device.scratch<byte>(visits.queries * 2 * width);
  float* steps = device.scratch<float>(visits.queries);
  auto each_query = [&](size_t cost, auto body) {
    device.each_row(visits.blocks.size(), cost * visits.queries / visits.blocks.size(), [&](size_t number, int) {
      const Block& block = visits.blocks[number];
      for (int token = 0, i = 0; token < block.tokens; token++)
        for (int head = block.head * group; head < (block.head + 1) * group; head++)
          body(block, i++, size_t(block.row + token), head);
    });
  };
  each_query(size, [&](const Block& block, int i, size_t row, int head) {
    alignas(64) float query[kMaxHead];
    place(kernels, projected + row * stride + head * head_stride, q_norm_, turns + row * 2 * shape.pairs, query);
    std::fill(query + size, query + width, 0.0f);
    steps[block.query + i] = kernels.narrow(query, width, queries + (block.query + i) * 2 * width);
  });

  float* partials = device.scratch<float>(visits.partial_floats);
  const size_t page_bytes = 4 * kPage * width;
  byte* expanded = device.scratch<byte>(device.pool.threads() * page_bytes);
  device.each_task(visits.tasks.size(), 2 * visits.query_pages * kPage * width, [&](int task, int thread) {
    auto [block, part] = visits.tasks[task];
    visit_pages(kernels, shape, visits.blocks[block], part, queries, steps, partials, expanded + thread * page_bytes);
  });

  each_query(visits.partial_floats / visits.queries, [&](const Block& block, int i, size_t row, int head) {
    float* sum = partials + block.partials + i * partial_size;
    for (int page = 1; block.split && page < block.pages; page++)
      kernels.merge(sum + page * block.tokens * group * partial_size, width, sum);
    const float* gate = shape.gated ? projected + row * stride + head * head_stride + size : nullptr;
    float total = sum[width + 1] + (sinks ? std::exp2(sinks[head] * float(M_LOG2E) - sum[width]) : 0);
    kernels.sigmoid_gate(gate, sum, 1 / total, shape.value_dim, out + (row * shape.heads + head) * shape.value_dim);
  });
}

Attention::Attention(Heads heads, std::vector<float> sinks, std::optional<Norm> norm, MatrixRef q, MatrixRef k,
                     MatrixRef v, MatrixRef o)
    : heads(std::move(heads)),
      depth(q->depth),
      columns(o->columns),
      sinks_(std::move(sinks)),
      all_(norm, {q, k, v}),
      keys_values_(norm, {k, v}),
      normed_keys_values_(std::nullopt, {k, v}),
      output_(o) {
  const AttentionShape& shape = this->heads.shape;
  require(q->columns == shape.heads * shape.head_dim * (1 + shape.gated) && o->depth == shape.heads * shape.value_dim &&
              k->columns == shape.kv_heads * shape.head_dim && v->columns == shape.kv_heads * shape.value_dim &&
              (sinks_.empty() || int(sinks_.size()) == shape.heads),
          "the attention's projections do not fit its heads");
}

void Attention::write(Device& device, const float* x, int rows, const float* turns, const std::vector<Span>& spans,
                      bool normed) const {
  const size_t stride = keys_values_.columns;
  float* keys = device.scratch<float>(rows * stride);
  (normed ? normed_keys_values_ : keys_values_).run(device, x, rows, nullptr, keys);
  heads.append(device, keys, stride, keys + heads.shape.kv_heads * heads.shape.head_dim, stride, turns, spans);
}

void Attention::run(Device& device, const float* x, int rows, const float* turns, const std::vector<Span>& spans,
                    const float* residual, float* out) const {
  const size_t stride = all_.columns;
  float* queries = device.scratch<float>(rows * stride);
  float* keys = queries + stride - keys_values_.columns;
  all_.run(device, x, rows, nullptr, queries);
  heads.append(device, keys, stride, keys + heads.shape.kv_heads * heads.shape.head_dim, stride, turns, spans);
  float* mixed = device.scratch<float>(size_t(rows) * output_->depth);
  heads.attend(device, queries, stride, turns, sinks_.empty() ? nullptr : sinks_.data(), spans, mixed);
  Encoded encoded(device, rows, output_->depth);
  encoded.need(output_->format);
  encoded.set_all(mixed, std::nullopt);
  multiply(device, encoded, {&output_, 1}, out, columns, residual);
}

void rope_turns(Device& device, const int32_t* positions, int rows, const float* inv_freq, const int32_t* axes,
                int pairs, float scale, float* turns) {
  device.each_row(rows, 16 * pairs, [&](size_t row, int) {
    for (int i = 0; i < pairs; i++) {
      float angle = positions[(axes ? std::clamp(axes[i], 0, 2) : 0) * rows + row] * inv_freq[i];
      turns[2 * row * pairs + i] = std::cos(angle) * scale;
      turns[(2 * row + 1) * pairs + i] = std::sin(angle) * scale;
    }
  });
}

}  // namespace paceline
