// Both passes on each instruction set, against the definition in double precision. The Python suite
// is wider, but this one needs no torch, and so runs under an emulator.
#include <numeric>

#include "arrays.h"

namespace oneflash::testing {
namespace {

ON_EACH_INSTRUCTION_SET(Attention);

bool given(const oneflash_tensor& tensor) { return tensor.dtype != ONEFLASH_ABSENT; }

std::vector<double> values_of(const oneflash_tensor& contiguous) {
  oneflash_tensor flat = contiguous;
  flat.stride[0] = 1;
  std::vector<double> values(contiguous.shape[0] * contiguous.stride[0]);
  for (int64_t index = 0; index < std::ssize(values); ++index) values[index] = get(flat, {index});
  return values;
}

double dot(const double* left, const double* right, int64_t count) {
  return std::inner_product(left, left + count, right, 0.0);
}

void add(double* sums, double factor, const double* terms, int64_t count) {
  for (int64_t index = 0; index < count; ++index) sums[index] += factor * terms[index];
}

// For a batch of one, with a bias and a mask of full extent.
struct Reference {
  const oneflash_attention& call;
  Shape shape;
  oneflash_tensor keep;
  std::vector<double> q = values_of(call.q), k = values_of(call.k), v = values_of(call.v);
  std::vector<double> dout = values_of(call.dout);
  std::vector<double> out = zeros(dout), dq = zeros(q), dk = zeros(k), dv = zeros(v);
  std::vector<double> dbias = std::vector<double>(shape.heads * shape.queries * shape.keys);

  static std::vector<double> zeros(const std::vector<double>& like) {
    return std::vector<double>(like.size());
  }

  // e^score, with the softcap's derivative.
  std::pair<double, double> weigh(double score, int64_t head, int64_t query, int64_t key) const {
    const int64_t behind = query + shape.keys - shape.queries - key;
    if (((call.flags & ONEFLASH_CAUSAL) != 0 && behind < 0) ||
        ((call.flags & ONEFLASH_WINDOW) != 0 && behind > call.window_left) ||
        (given(call.mask) && get(call.mask, {0, head, query, key}) == 0)) {
      return {0, 0};
    }
    const double share = call.softcap != 0 ? std::tanh(score / call.softcap) : 0;
    if (call.softcap != 0) score = call.softcap * share;
    if (given(call.alibi_slopes)) score -= get(call.alibi_slopes, {head}) * std::fabs(behind);
    if (given(call.bias)) score += get(call.bias, {0, head, query, key});
    return {std::exp(score), 1 - share * share};
  }

  void attend(int64_t head, int64_t query) {
    const auto [batch, queries, keys, heads, kv_heads, dim, value_dim] = shape;
    const double scale = 1 / std::sqrt(dim);
    const int64_t row = query * heads + head;
    const auto key_row = [&](int64_t key) {
      return key * shape.kv_heads + head * shape.kv_heads / shape.heads;
    };
    const auto kept = [&](int64_t key) {
      return get(keep, {0, head, query, key}) / (1 - call.dropout);
    };
    std::vector<std::pair<double, double>> weights;
    double sum = given(call.sinks) ? std::exp(get(call.sinks, {head})) : 1e-300;
    for (int64_t key = 0; key < keys; ++key) {
      weights.push_back(
          weigh(scale * dot(&q[row * dim], &k[key_row(key) * dim], dim), head, query, key));
      sum += weights.back().first;
    }
    for (int64_t key = 0; key < keys; ++key) {
      const double weight = weights[key].first / sum * kept(key);
      add(&out[row * value_dim], weight, &v[key_row(key) * value_dim], value_dim);
      add(&dv[key_row(key) * value_dim], weight, &dout[row * value_dim], value_dim);
    }
    const double delta = dot(&dout[row * value_dim], &out[row * value_dim], value_dim);
    for (int64_t key = 0; key < keys; ++key) {
      const double dweight =
          kept(key) * dot(&dout[row * value_dim], &v[key_row(key) * value_dim], value_dim);
      const double dscore = weights[key].first / sum * (dweight - delta);
      dbias[(head * queries + query) * keys + key] = dscore;
      add(&dq[row * dim], scale * dscore * weights[key].second, &k[key_row(key) * dim], dim);
      add(&dk[key_row(key) * dim], scale * dscore * weights[key].second, &q[row * dim], dim);
    }
  }
};

void expect_close(const char* name, const oneflash_tensor& result, const std::vector<double>& exact,
                  double bound) {
  const std::vector<double> found = values_of(result);
  double largest = 0;
  for (const double value : exact) largest = std::max(largest, std::abs(value));
  for (size_t index = 0; index < exact.size(); ++index) {
    ASSERT_NEAR(found[index], exact[index], bound * largest) << name << " at " << index;
  }
}

void check(Arrays& arrays, const oneflash_attention& call, const Shape& shape) {
  const oneflash_dropout_args mask{
      .struct_size = sizeof mask,
      .dropout = call.dropout,
      .rng_state = call.rng_state,
      .keep = arrays.blank(ONEFLASH_BOOL, {1, shape.heads, shape.queries, shape.keys})};
  ASSERT_EQ(oneflash_dropout_mask(&mask), ONEFLASH_OK);
  Reference reference{call, shape, mask.keep};
  for (int64_t row = 0; row < shape.heads * shape.queries; ++row) {
    reference.attend(row % shape.heads, row / shape.heads);
  }
  constexpr double kEpsilons[] = {0, 1e-5, 0x1p-10, 0x1p-7};
  const double epsilon = kEpsilons[call.out.dtype];
  ASSERT_EQ(oneflash_forward(&call), ONEFLASH_OK) << oneflash_last_error();
  expect_close("out", call.out, reference.out, 3 * epsilon);
  if (call.q.dtype == ONEFLASH_FLOAT8_E4M3) return;
  ASSERT_EQ(oneflash_backward(&call), ONEFLASH_OK) << oneflash_last_error();
  expect_close("dq", call.dq, reference.dq, 4 * epsilon);
  expect_close("dk", call.dk, reference.dk, 4 * epsilon);
  expect_close("dv", call.dv, reference.dv, 4 * epsilon);
  if (given(call.dbias)) expect_close("dbias", call.dbias, reference.dbias, 4 * epsilon);
}

constexpr Shape kShapes[] = {
    {1, 70, 150, 2, 1, 40, 24},  // several tiles, with every kind of edge
    {1, 45, 20, 1, 1, 5, 72},    // more queries than keys
    {1, 1, 700, 7, 1, 32, 80},   // streamed, and split over the keys
    {1, 2, 100, 2, 2, 9, 3},     // streamed from a copy
    {1, 3, 600, 4, 1, 16, 16},   // one narrow tile, split over the keys
    {1, 600, 140, 1, 1, 8, 8},   // several tasks hand dk and dv on
};

TEST_P(Attention, MatchesTheDefinition) {
  for (int32_t dtype = ONEFLASH_FLOAT32; dtype <= ONEFLASH_FLOAT8_E4M3; ++dtype) {
    for (const Shape& shape : kShapes) {
      SCOPED_TRACE(::testing::Message() << "dtype " << dtype << ", keys " << shape.keys);
      Arrays arrays;
      oneflash_attention call = dense_call(arrays, shape, dtype);
      call.flags = dtype == ONEFLASH_FLOAT16 ? ONEFLASH_CAUSAL : 0;
      check(arrays, call, shape);
    }
  }
}

TEST_P(Attention, MatchesItWithAllOptionsTogether) {
  for (const int32_t dtype : {ONEFLASH_FLOAT32, ONEFLASH_BFLOAT16}) {
    for (const Shape& shape : kShapes) {
      SCOPED_TRACE(::testing::Message() << "dtype " << dtype << ", keys " << shape.keys);
      Arrays arrays;
      oneflash_attention call = dense_call(arrays, shape, dtype);
      const std::vector scores{shape.batch, shape.heads, shape.queries, shape.keys};
      call.flags = ONEFLASH_CAUSAL | ONEFLASH_WINDOW |
                   (dtype == ONEFLASH_FLOAT32 ? ONEFLASH_CENTER_KEYS : 0);
      call.window_left = shape.keys * 9 / 10;
      call.softcap = 1.5;
      call.dropout = 0.25;
      call.rng_state = arrays.ints<int64_t>({3, 4});
      call.alibi_slopes = arrays.blank(ONEFLASH_FLOAT32, {shape.heads});
      std::fill_n(static_cast<float*>(call.alibi_slopes.data), shape.heads, 0.01F);
      call.sinks = arrays.random(dtype, {shape.heads});
      call.bias = arrays.random(dtype, scores);
      call.dbias = arrays.blank(dtype, scores);
      call.mask = arrays.random(ONEFLASH_BOOL, scores);
      check(arrays, call, shape);
    }
  }
}

}  // namespace
}  // namespace oneflash::testing
